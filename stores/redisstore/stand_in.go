package redisstore

import (
	"context"
	"sync"

	"github.com/retryquota/retryquota/ratelimit"
)

// A standIn is the quota that answers while the server does not. It follows the fleet's
// balance, or each pause of the server would give every process a whole new quota.
type standIn struct {
	*ratelimit.Elastic

	mu      sync.Mutex   // keeps callers from the tokens that follow has just given back
	restore func() error // gives back what follow took last; nil before that
}

// follow lowers the stand-in's balance to the fleet's, by taking the tokens beyond that. It first
// gives back those that it took the last time, so the balance can also rise.
func (s *standIn) follow(balance uint) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.restore != nil {
		_ = s.restore()
	}
	for s.restore = nil; s.restore == nil; { // again if a deposit expires in between
		s.restore, _ = s.Elastic.GetToken(context.Background(), max(s.Remaining(), balance)-balance)
	}
}

// charge takes the cost that the fleet has paid, if it has that much, and returns its refund.
func (s *standIn) charge(cost uint) func() error {
	if release, err := s.GetToken(context.Background(), cost); err == nil {
		return release
	}
	return func() error { return nil }
}

func (s *standIn) GetToken(ctx context.Context, cost uint) (func() error, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.Elastic.GetToken(ctx, cost)
}
