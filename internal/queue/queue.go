// Package queue is a line of waiting goroutines, in order of arrival.
package queue

import (
	"container/list"
	"iter"
)

// A Queue holds waiters, each with a value of type T. It has no lock of its own: its
// owner guards it, and the waiters' values, with the mutex that guards what they wait for.
// The zero value is empty. Each method takes constant time.
type Queue[T any] struct{ waiters list.List }

// A Waiter is one goroutine's place in a [Queue].
type Waiter[T any] struct {
	Value T

	place *list.Element // nil once the waiter has left
	woken chan struct{}
}

// Len returns the number of waiters.
func (q *Queue[T]) Len() int { return q.waiters.Len() }

// Join adds a waiter at the back.
func (q *Queue[T]) Join(value T) *Waiter[T] {
	w := &Waiter[T]{Value: value, woken: make(chan struct{}, 1)}
	w.place = q.waiters.PushBack(w)
	return w
}

// Rejoin puts w, which has left, back at the front.
func (q *Queue[T]) Rejoin(w *Waiter[T]) { w.place = q.waiters.PushFront(w) }

// First returns the waiter at the front, or nil if there is none.
func (q *Queue[T]) First() *Waiter[T] { return waiterAt[T](q.waiters.Front()) }

// Last returns the waiter at the back, or nil if there is none.
func (q *Queue[T]) Last() *Waiter[T] { return waiterAt[T](q.waiters.Back()) }

func waiterAt[T any](place *list.Element) *Waiter[T] {
	if place == nil {
		return nil
	}
	return place.Value.(*Waiter[T])
}

// All yields the waiters from the front, each in constant time. The queue must not change meanwhile.
func (q *Queue[T]) All() iter.Seq[*Waiter[T]] {
	return func(yield func(*Waiter[T]) bool) {
		for e := q.waiters.Front(); e != nil; e = e.Next() {
			if !yield(e.Value.(*Waiter[T])) {
				return
			}
		}
	}
}

// Leave takes w out, and reports whether it was still in. A waiter whose context
// ends learns from this whether it was served at the same moment.
func (q *Queue[T]) Leave(w *Waiter[T]) bool {
	if w.place == nil {
		return false
	}
	q.waiters.Remove(w.place)
	w.place = nil
	return true
}

// Serve takes w out and wakes it.
func (q *Queue[T]) Serve(w *Waiter[T]) {
	q.Leave(w)
	w.Wake()
}

// Wake signals [Waiter.Woken], and leaves the waiter in its place. It never blocks.
func (w *Waiter[T]) Wake() {
	select {
	case w.woken <- struct{}{}:
	default: // an earlier signal has not been received yet, and serves for both
	}
}

// Woken returns the channel on which the waiter's goroutine waits, without the lock.
func (w *Waiter[T]) Woken() <-chan struct{} { return w.woken }
