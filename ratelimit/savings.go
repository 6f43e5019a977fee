package ratelimit

import (
	"time"

	"github.com/retryquota/retryquota/internal/saturate"
)

// savingsSlots is how many parts an Elastic's Window is kept in.
const savingsSlots = 10

// savings is the sum of the deposits of the last window. A slot is dropped as soon as
// its start is a window old, so no deposit counts for longer than a window.
type savings struct {
	width   time.Duration // of a slot; 0 saves nothing
	current int64         // the slot that add fills, counted from time 0
	slots   [savingsSlots]uint
	total   uint
}

// add puts amount in the current slot.
func (s *savings) add(amount uint) {
	if s.width > 0 {
		slot := &s.slots[s.current%savingsSlots]
		*slot = saturate.Add(*slot, amount)
		s.total = saturate.Add(s.total, amount)
	}
}

// advance moves to the slot of now, and drops those that are too old.
func (s *savings) advance(now time.Duration) {
	if s.width == 0 || s.untilNextSlot(now) > 0 {
		return
	}
	slot := int64(now / s.width)
	for i := max(s.current+1, slot-savingsSlots+1); i <= slot; i++ {
		s.slots[i%savingsSlots] = 0
	}
	// Sum afresh: a total that saturated cannot be undone by subtracting.
	s.current, s.total = slot, 0
	for _, amount := range s.slots {
		s.total = saturate.Add(s.total, amount)
	}
}

func (s *savings) untilNextSlot(now time.Duration) time.Duration {
	return s.width - (now - time.Duration(s.current)*s.width)
}

// inCurrentSlot is a measure of how busy the client is.
func (s *savings) inCurrentSlot() uint { return s.slots[s.current%savingsSlots] }
