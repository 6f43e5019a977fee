package token

import "context"

// WithoutQueueing returns a context under which a quota that would make its caller wait
// for tokens returns [MustQueue] instead.
func WithoutQueueing(ctx context.Context) context.Context { return noQueue{ctx} }

// MayQueue returns [MustQueue] for a context from [WithoutQueueing], and otherwise nil.
func MayQueue(ctx context.Context) error {
	if ctx.Value(noQueueKey{}) != nil {
		return MustQueue{}
	}
	return nil
}

// MustQueue says that the tokens are not there now, but that the quota would wait for them.
type MustQueue struct{}

func (MustQueue) Error() string { return "no retry token taken: the caller would have to queue" }

type noQueueKey struct{}

type noQueue struct{ context.Context }

func (c noQueue) Value(key any) any {
	if key == (noQueueKey{}) {
		return true
	}
	return c.Context.Value(key)
}
