// Package contend keeps cores from fighting over one cache line.
//
// Moving a line between cores costs ten times what an atomic write to it does. If the
// loser of a race tries again at once, the line moves on every write and both crawl. If
// it stands back for a moment, the winner gets many writes done at full speed.
package contend

import "sync"

// Pause stands back for a few microseconds. It does not yield the processor, which on
// a busy machine could take milliseconds to come back.
//
//go:noinline
func Pause() {
	for range 8000 {
	}
}

// Lock locks mu, which must only ever be held briefly. If it is held, Lock pauses a few
// times before it queues.
func Lock(mu *sync.Mutex) {
	for range 3 {
		if mu.TryLock() {
			return
		}
		Pause()
	}
	mu.Lock()
}
