package budget_test

import (
	"math"
	"slices"
	"testing"

	"github.com/retryquota/retryquota/budget"
)

// The tests in lab/model compare Bucket and Budget with exact models.

func TestBucketTimeline(t *testing.T) {
	b := budget.NewBucket(5, 1, 200)
	var allowed []uint64
	for now := uint64(0); now <= 1120; now += 80 {
		if now == 560 {
			if wait, ok := b.RetryAfter(now, 1); wait != 40 || !ok {
				t.Errorf("RetryAfter at 560 = %d, %v, want 40, true", wait, ok)
			}
		}
		if b.TryAcquireOne(now) {
			allowed = append(allowed, now)
		}
	}
	if want := []uint64{0, 80, 160, 240, 320, 400, 480, 640, 800, 1040}; !slices.Equal(allowed, want) {
		t.Errorf("allowed at %d, want %d", allowed, want)
	}
}

func TestBucketIsAValue(t *testing.T) {
	b := budget.NewBucket(0, 0, 0)
	if b != budget.NewBucket(1, 1, 1) {
		t.Errorf("zero arguments gave %+v", b)
	}
	if got := [3]uint64{b.Capacity(), b.RefillAmount(), b.RefillInterval()}; got != [3]uint64{1, 1, 1} {
		t.Errorf("the capacity, amount and interval are %v", got)
	}
	before := b
	b.Available(9)
	b.TryAcquire(9, 2)
	if _, ok := b.RetryAfter(9, 2); ok || b != before {
		t.Errorf("looking changed %+v to %+v, or a cost above the capacity is ok (%v)", before, b, ok)
	}
	b.TryAcquireOne(0)
	if before.Available(0) != 1 {
		t.Error("a copy shares its tokens")
	}
	var zero budget.Bucket
	if _, ok := zero.RetryAfter(math.MaxUint64, 1); ok || zero.TryAcquireOne(5) {
		t.Error("the zero value has tokens")
	}
}
