package hold

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const (
	ms      = time.Millisecond
	maxHold = 2 * time.Second
)

// play tells g of one attempt after another. F, S, U and V are a first attempt that fails, succeeds,
// is unclear and is void; in lower case they are a retry. A dot is an attempt that stays under way,
// and an underscore is a second.
func play(g *Gate, story string) {
	for _, c := range story {
		switch isRetry := c >= 'a'; c {
		case 'F', 'f':
			g.End(g.Begin(), isRetry, Failed)
		case 'S', 's':
			g.End(g.Begin(), isRetry, Up)
		case 'U', 'u':
			g.End(g.Begin(), isRetry, Unclear)
		case 'V':
			g.End(g.Begin(), isRetry, Void)
		case '.':
			g.Begin()
		case '_':
			time.Sleep(time.Second)
		}
	}
}

func TestWhenTheDependencyIsDown(t *testing.T) {
	halfFail, fewSucceed := strings.Repeat("FS", 400), strings.Repeat(strings.Repeat("F", 19)+"S", 100)
	for _, tt := range []struct {
		reason, story string
		down, outage  bool
	}{
		{"five failures may be chance", "FFFFF", false, false},
		{"six are not", "FFFFFF", true, false},
		{"retries count", "FFffff", true, false},
		{"one call proves nothing", "Fffffffff", false, false},
		{"a success ends the run", "FFFFFSF", false, false},
		{"so does a retry's", "FFFFFFs", false, false},
		{"the run is forgotten", "FFFFFF_____", false, false},
		{"and starts afresh", "FFFFF_____F", false, false},
		{"where half of the calls fail, it takes more", halfFail + strings.Repeat("F", 15), false, false},
		{"one in a million", halfFail + strings.Repeat("F", 20), true, false},
		{"and retries are no news", halfFail + strings.Repeat("Ff", 15), false, false},
		{"that wears off", halfFail + strings.Repeat("S", 250) + "FFFFFF", true, false},
		{"being down does not raise the bar", strings.Repeat("F", 500) + strings.Repeat("S", 20) + "FFFFFF", true, false},
		{"attempts under way count against the run", strings.Repeat("F..", 10), false, false},
		{"unless they are the fewer", strings.Repeat("FF.", 10), true, false},
		{"or came after the earliest, of which most have failed", strings.Repeat("F", 21) + strings.Repeat(".", 100) + "F", true, false},
		{"or have ended without a verdict", "F" + strings.Repeat("V", 100) + "FFFFF", true, false},
		{"or belong to a run that is forgotten", "F" + strings.Repeat(".", 100) + "_____FFFFFF", true, false},
		{"half of the earliest is not enough", "F" + strings.Repeat(".F", 16) + strings.Repeat("..F", 30), false, false},
		{"an unknown error may be an answer", "FFFFFUF", false, false},
		{"but does not show a recovery", "FFFFFFU", true, false},
		{"unless it is a retry's", "FFFFFFu", false, false},
		{"a stray failure does not make a run old", "F___FFFFF", true, false},
		{"a run that is older than a hold", "FFFFFF__", true, true},
		{"nearly all calls have begun to fail", fewSucceed + "f", false, false},
		{"and have for as long as a hold", fewSucceed + "__f", false, true},
		{"most is not nearly all", strings.Repeat("FFFFS", 100) + "__f", false, false},
		{"but their retries work", fewSucceed + "__fs", false, false},
		{"that is forgotten too", fewSucceed + "f_____", false, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			var g Gate
			play(&g, tt.story)
			s := g.State(maxHold)
			if s.Down != tt.down || s.Outage != tt.outage {
				t.Errorf("%s: down is %v, and outage %v", tt.reason, s.Down, s.Outage)
			}
			if want := tt.down && !tt.outage; s.Hold != want {
				t.Errorf("%s: hold is %v", tt.reason, s.Hold)
			}
		})
	}
}

func TestTheLastSuccessesOfAShutdown(t *testing.T) {
	for story, want := range map[string]bool{strings.Repeat("F", 20): true, strings.Repeat("FF.", 10): false, "FFFFFF": false} {
		var g Gate
		early := g.Begin()
		play(&g, story)
		g.End(early, false, Up)
		if got := g.State(maxHold).Down; got != want {
			t.Errorf("%s: down is %v", story, got)
		}
	}
}

func TestEarlierAttemptsAreNoPartOfTheTally(t *testing.T) {
	var g Gate
	play(&g, strings.Repeat("F..", 10))
	for range 20 {
		g.End(0, true, Failed)
	}
	if g.State(maxHold).Down {
		t.Error("most attempts since the first failure are still under way")
	}
}

// A crowd is retries at a gate that is down.
type crowd struct {
	Gate
	turns atomic.Int64
	wg    sync.WaitGroup
}

func newCrowd(ctx context.Context, n int, limit time.Duration) *crowd {
	c := new(crowd)
	play(&c.Gate, "FFFFFF")
	for range n {
		c.wg.Go(func() { c.Wait(ctx, limit, false, func() bool { c.turns.Add(1); return true }) })
	}
	synctest.Wait()
	return c
}

func TestWhoGivesTurns(t *testing.T) {
	for _, tt := range []struct {
		reason, story string
		turns         int64
	}{
		{"a first attempt gives one", "SSS", 3},
		{"a retry gives two", "ss", 4},
		{"even if a probe has just failed", "fss", 4},
		{"but not among new calls, which will give turns", "Ffss", 0},
		{"nor if a retry has failed since the recovery", "sfs", 2},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := newCrowd(t.Context(), 1000, time.Minute)
			time.Sleep(retryMemory + ms)
			c.turns.Store(0)
			play(&c.Gate, tt.story)
			synctest.Wait()
			if c.turns.Load() != tt.turns {
				t.Errorf("%s: %d turns", tt.reason, c.turns.Load())
			}
		})
	}
}

func TestProbesSlowDownAsTheRunGrows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd(t.Context(), 1000, time.Minute)
		for range 600 {
			time.Sleep(100 * ms)
			play(&c.Gate, "F")
		}
		c.wg.Wait()
		if n := c.turns.Load(); n < 30 || n > 45 { // one every 200 ms would be 300
			t.Errorf("%d probes in a minute", n)
		}
	})
}

func TestNewRetriesGoBehindThoseStillHeld(t *testing.T) {
	for _, tt := range []struct {
		reason, story string
		want          bool
	}{
		{"just after a recovery", "Sf", true},
		{"not when a hold's time has passed since", "S__f", false},
		{"unless retries work", "S__fs", true},
		{"not where most calls fail", "S" + strings.Repeat("FFS", 30) + "f", false},
		{"unless their retries work", "S" + strings.Repeat("FFS", 30) + "s", true},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := newCrowd(t.Context(), 5000, time.Minute)
			play(&c.Gate, tt.story)
			if s := c.State(maxHold); s.Hold != tt.want || s.Held == 0 {
				t.Errorf("%s: %+v", tt.reason, s)
			}
		})
	}
}

func TestThePriceRisesOnlyAsHoldsRunOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd(t.Context(), 100, 150*ms)
		early := c.State(maxHold).Price
		time.Sleep(100 * ms)
		late := c.State(maxHold).Price
		play(&c.Gate, "S")
		if early != 1 || late != 4 {
			t.Errorf("the price is %d, and then %d", early, late)
		}
		if up := c.State(maxHold).Price; up != 1 {
			t.Errorf("the price is %d after a success", up)
		}
	})
}

func TestALastAttemptDoesNotMissASuccess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Gate
		play(&g, "Ff")
		if !g.State(maxHold).Suspect {
			t.Fatal("the dependency is not suspect")
		}
		play(&g, "S") // between State and Wait
		if !g.Wait(t.Context(), maxHold, true, func() bool { return true }) {
			t.Error("the hold ran out")
		}
	})
}

func TestOneSlowAnswerAmongTheLatestShowsThatSlowIsUsual(t *testing.T) {
	for prompt, swamped := range map[int]bool{promptEnough - 1: false, promptEnough: true} {
		synctest.Test(t, func(t *testing.T) {
			var g Gate
			play(&g, strings.Repeat("S", 100))
			g.End(g.Begin(), false, Slow)
			play(&g, strings.Repeat("S", prompt)+"FFFFFF")
			for range 2 {
				go g.Wait(t.Context(), maxHold, false, func() bool { return true })
			}
			synctest.Wait()
			g.End(g.Begin(), false, Slow)
			if got := g.State(maxHold).Price == Prohibitive; got != swamped {
				t.Errorf("after %d prompt answers, swamped is %v", prompt, got)
			}
		})
	}
}

func TestProbesDoNotDoubleWhileAnswersAreSlow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd(t.Context(), 100, time.Minute)
		c.promptInARow.Store(promptEnough)
		for range 7 {
			c.End(c.Begin(), false, Slow)
			time.Sleep(150 * ms)
		}
		if n := c.turns.Load(); n != 5 {
			t.Errorf("%d turns in just over a second, want 5", n)
		}
	})
}

// synctest.Test itself fails if a goroutine is left.
func TestNothingIsLeftBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		c := newCrowd(ctx, 5000, time.Hour)
		cancel()
		c.wg.Wait()
		play(&c.Gate, strings.Repeat("S", 50))
		if c.probeTimer != nil || c.held() > 0 {
			t.Errorf("a timer: %v; %d held", c.probeTimer != nil, c.held())
		}
		if c.troubled.Load() {
			t.Error("the gate is still troubled")
		}
	})
}
