// Package redisstore shares a sliding window ([Store]) or a retry quota ([Quota])
// between processes, through Redis or Valkey: a single server, Sentinel, Cluster or Ring.
// It needs Redis 6.0, and is tested on Redis 7.0 and Valkey 9.1.
//
// Each decision is one atomic script, on the server's clock. Concurrent callers share
// round trips. Every key that it writes starts with "retryquota:1:" and expires.
//
// After a call has failed, each idle connection to its server is tested with a write that changes
// nothing, so that a failover is over in about a second.
//
// By default a Cluster stops serving every key once it has lost a primary without a replica.
// Set cluster-require-full-coverage to no to keep the other shards going.
package redisstore

import (
	"context"
	"reflect"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/stores/internal/batch"
	"github.com/retryquota/retryquota/stores/internal/windowkey"
	"github.com/retryquota/retryquota/window"
)

// A Store is a [window.Store] on Redis. It is safe for concurrent use.
//
// Each script touches one key, so a Cluster may move slots, and a proxy may shard by key. A
// call whose reply is lost is not sent again: it counts once, and its Limiter falls back.
// Concurrent callers share round trips, with up to 256 keys in each and eight under way to a shard.
//
// Buckets are rounded up to whole microseconds, and limits are capped at 2^53-1.
type Store struct {
	client   redis.UniversalClient
	failover failoverFinder
	queues   sync.Map // a *windowQueue for each shard's name
}

// Requests that differ only in their cost are decided together. The jobs are those costs.
type (
	windowQueue = batch.Queue[window.Request, uint, window.Decision]
	windowGroup = batch.Group[window.Request, uint, window.Decision]
)

// New returns a Store that uses client, which must not be nil and stays the caller's to close.
func New(client redis.UniversalClient) *Store {
	mustHave(client)
	return &Store{client: client, failover: failoverFinder{client: client}}
}

// mustHave panics if client is nil, which would otherwise pass for a server that is down.
func mustHave(client redis.UniversalClient) {
	v := reflect.ValueOf(client)
	nilPointer := v.Kind() == reflect.Pointer && v.IsNil()
	if client == nil || nilPointer {
		panic("redisstore: the client is nil")
	}
}

// Take implements [window.Store].
func (s *Store) Take(ctx context.Context, req window.Request) (window.Decision, error) {
	cost := req.Cost
	req.Cost, req.Limit = 0, narrow(min(uint64(req.Limit), windowkey.MaxCount))
	if cost > req.Limit {
		return window.Decision{}, budget.ErrTooCostly
	}
	d, err := s.queue(s.Shard(req)).Do(ctx, req, cost)
	if err != nil {
		s.failover.callFailed(ctx, windowkey.Of(req), err)
	}
	return d, err
}

// Shard implements [window.ShardedStore]. It returns the address of the key's server on
// a Cluster or Ring, and "" on any other client or while that is unknown.
func (s *Store) Shard(req window.Request) string {
	if _, single := s.client.(*redis.Client); single {
		return "" // without hashing the key
	}
	_, addr := serverOf(s.client, windowkey.Of(req))
	return addr
}

// queue returns a shard's queue. Each has its own, so that one that hangs holds up no other.
func (s *Store) queue(shard string) *windowQueue {
	q, ok := s.queues.Load(shard)
	if !ok {
		q, _ = s.queues.LoadOrStore(shard, &windowQueue{MaxKeys: 256, MaxInFlight: 8, Send: s.send})
	}
	return q.(*windowQueue)
}
