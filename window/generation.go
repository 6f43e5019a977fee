package window

import "math/bits"

// A keyID is a key's 127-bit hash under random seeds, with the last bit set. Keeping it
// in place of the key makes a long key cost no more than a short one.
type keyID [2]uint64

// A generation is a hash table of Counts, to which keys are only ever added. With many
// keys a lookup costs what its cache misses do: one here, and three in a Go map.
type generation struct {
	slots []slot // by linear probing; at most four in five are used
	used  int
}

type slot struct {
	id     keyID
	counts Counts
}

func (s *slot) free() bool { return s.id[1] == 0 }

// slotOf returns id's slot, or the free one where it belongs.
func (g *generation) slotOf(id keyID) *slot {
	i, _ := bits.Mul64(id[0], uint64(len(g.slots)))
	for !g.slots[i].free() && g.slots[i].id != id {
		i++
		if i == uint64(len(g.slots)) {
			i = 0
		}
	}
	return &g.slots[i]
}

// find returns id's counts, or nil. They stay where they are until the next add.
func (g *generation) find(id keyID) *Counts {
	if g.used > 0 {
		if s := g.slotOf(id); !s.free() {
			return &s.counts
		}
	}
	return nil
}

// add gives id, which is new, a copy of counts, or empty ones if that is nil.
func (g *generation) add(id keyID, counts *Counts) *Counts {
	g.used++
	if 5*g.used > 4*len(g.slots) {
		old := g.slots
		g.slots = make([]slot, 2*g.used)
		for _, s := range old {
			if !s.free() {
				*g.slotOf(s.id) = s
			}
		}
	}
	s := g.slotOf(id)
	s.id = id
	if counts != nil {
		s.counts = *counts
	}
	return &s.counts
}
