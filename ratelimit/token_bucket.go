package ratelimit

import (
	"math"
	"sync"
	"sync/atomic"
)

// A TokenBucket holds up to a capacity of tokens. Time does not refill it: tokens
// come back only through [TokenBucket.Refund].
//
// It is safe for concurrent use, and each method takes effect at one instant.
// The zero value is an empty bucket of capacity 0. It must not be copied.
type TokenBucket struct {
	// word is the whole state, room<<32 | tokens, so that one compare-and-swap
	// changes it. It is wideWord when the capacity is too large for that. The
	// state is then in wide, and word enters and leaves wideWord only under mu.
	word atomic.Uint64
	mu   sync.Mutex
	wide level
}

// wideWord would be a capacity above 32 bits, so no packed state equals it.
const wideWord = math.MaxUint64

// level is the state of a bucket.
type level struct{ tokens, room uint }

func (l level) capacity() uint { return l.tokens + l.room }

func (l level) minus(amount uint) (level, bool) {
	if amount > l.tokens {
		return l, false
	}
	return level{l.tokens - amount, l.room + amount}, true
}

func (l level) plus(amount uint) level {
	amount = min(amount, l.room)
	return level{l.tokens + amount, l.room - amount}
}

func (l level) pack() uint64 {
	if uint64(l.capacity()) > math.MaxUint32 {
		return wideWord
	}
	return uint64(l.room)<<32 | uint64(l.tokens)
}

func unpack(word uint64) level {
	return level{tokens: uint(uint32(word)), room: uint(word >> 32)}
}

// NewTokenBucket returns a full bucket.
func NewTokenBucket(capacity uint) *TokenBucket {
	b := new(TokenBucket)
	b.reshape(capacity, capacity)
	return b
}

// Retrieve takes amount tokens, or none if the bucket holds fewer.
// It returns the tokens that are left, and whether it took any.
func (b *TokenBucket) Retrieve(amount uint) (available uint, retrieved bool) {
	for word := b.word.Load(); word != wideWord; word = b.word.Load() {
		l, ok := unpack(word).minus(amount)
		if !ok || b.word.CompareAndSwap(word, l.pack()) {
			return l.tokens, ok
		}
	}
	return b.update(func(l level) level {
		l, retrieved = l.minus(amount)
		return l
	}).tokens, retrieved
}

// Refund adds amount tokens. Those above the capacity are dropped.
func (b *TokenBucket) Refund(amount uint) {
	// The word's upper half is the room, which is 0 in a healthy client's bucket. Writing
	// nothing then keeps the cache line shared between cores.
	if b.word.Load() > math.MaxUint32 {
		b.add(amount)
	}
}

func (b *TokenBucket) add(amount uint) {
	for word := b.word.Load(); word != wideWord; word = b.word.Load() {
		if b.word.CompareAndSwap(word, unpack(word).plus(amount).pack()) {
			return
		}
	}
	b.update(func(l level) level { return l.plus(amount) })
}

// Resize sets the capacity, reading 0 as 1, and returns the tokens that remain.
// Shrinking drops the excess, and growing adds no tokens.
func (b *TokenBucket) Resize(size uint) uint {
	return b.reshape(max(size, 1), 0).tokens
}

// Capacity returns the most tokens that the bucket can hold.
func (b *TokenBucket) Capacity() uint { return b.load().capacity() }

// Remaining returns the tokens in the bucket.
func (b *TokenBucket) Remaining() uint { return b.load().tokens }

// reshape sets the capacity and adds tokens, in one step.
func (b *TokenBucket) reshape(capacity, add uint) level {
	return b.update(func(l level) level {
		return level{room: capacity}.plus(l.tokens).plus(add)
	})
}

func (b *TokenBucket) load() level {
	if word := b.word.Load(); word != wideWord {
		return unpack(word)
	}
	return b.update(func(l level) level { return l })
}

// update is the general, slow way to change the state. change may run again if
// a lock-free call gets in between.
func (b *TokenBucket) update(change func(level) level) level {
	b.mu.Lock()
	defer b.mu.Unlock()
	for {
		word := b.word.Load()
		if word != wideWord {
			b.wide = unpack(word)
		}
		b.wide = change(b.wide)
		if b.word.CompareAndSwap(word, b.wide.pack()) {
			return b.wide
		}
	}
}
