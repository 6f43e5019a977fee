package storm

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
)

// searchWorlds plays seeded random worlds against the two contenders that pair draws. It returns in
// how many the first loses clearly more calls than the second, and in how many clearly fewer.
func searchWorlds(t *testing.T, worlds int, pair func(*rand.Rand) (with, without Contender)) (worse, better int) {
	var timesWorse, timesBetter atomic.Int64
	t.Run("each", func(t *testing.T) {
		for i := range worlds {
			t.Run(fmt.Sprint(i), func(t *testing.T) {
				t.Parallel()
				rng := rand.New(rand.NewPCG(3, uint64(i)))
				name, s := randomWorld(rng)
				with, without := pair(rng)
				ours, theirs := Lost.of(Run(t, s, with, 1)), Lost.of(Run(t, s, without, 1))
				if clearlyMore(ours, theirs) {
					timesWorse.Add(1)
					t.Logf("%s: %v calls lost with %s, and %v with %s", name, ours, with.Name, theirs, without.Name)
				} else if clearlyMore(theirs, ours) {
					timesBetter.Add(1)
				}
			})
		}
	})
	worse, better = int(timesWorse.Load()), int(timesBetter.Load())
	t.Logf("of %d worlds, the option is clearly worse in %d, and clearly better in %d", worlds, worse, better)
	return worse, better
}

func TestMaxInFlightInRandomWorlds(t *testing.T) {
	worlds := pick(100, 2000)
	worse, _ := searchWorlds(t, worlds, func(rng *rand.Rand) (with, without Contender) {
		slots := int(between(rng, 2.0, 100))
		return limitedTo(slots), semaphoreOf(slots)
	})
	if worse > worlds/100 {
		t.Error("want it worse than a semaphore in at most 1%")
	}
}

// Adaptive loses where throttles come in spells or for some keys only, and calls have deadlines. That is
// so in 2.9% of the worlds. The order of goroutines tips a few more either way.
func TestAdaptiveInRandomWorlds(t *testing.T) {
	worlds := pick(100, 2000)
	worse, better := searchWorlds(t, worlds, func(*rand.Rand) (with, without Contender) { return Adaptive(), Ours() })
	if most := pick(5, 64); worse > most {
		t.Errorf("want it worse in at most %d", most)
	}
	if better < worlds/20 {
		t.Error("want it better in at least 5%")
	}
}
