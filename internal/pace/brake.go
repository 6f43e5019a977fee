package pace

import (
	"time"

	"github.com/retryquota/retryquota/internal/pause"
)

// brakeGap is the time between the calls that leave a braked line.
const brakeGap = 200 * time.Millisecond

// Brake turns the brake on or off. It is for a dependency that is down. Failures are quick, so a
// whole job would otherwise pass through the window during a restart, and leave more retries
// than could be sent before their holds ran out.
//
// Under the brake, the calls that are in line stay there, apart from one every brakeGap, which tests
// the dependency. A new call that finds room still goes, and so does a paid retry.
func (w *Window) Brake(on bool) {
	if on == w.braked.Load() || on && !w.active() {
		return
	}
	w.lock()
	defer w.unlock()
	w.braked.Store(on)
}

// Braked reports whether the brake is on.
func (w *Window) Braked() bool { return w.braked.Load() }

// due returns how many waiters get a slot as soon as there is room.
func (w *Window) due() int {
	if w.braked.Load() {
		return w.paidRetries.Len()
	}
	return w.waiting()
}

// letOneGo runs when the brake's timer fires.
func (w *Window) letOneGo() {
	w.lock()
	defer w.unlock()
	pause.Clear(&w.brakeTimer) // unlock starts it again
	if w.waiting() > 0 && !w.full() {
		w.serveNext(time.Now())
	}
}
