package redisstore

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/storeguard"
)

// connectionTestTimeout bounds a test of idle connections, on a client that honours deadlines.
const connectionTestTimeout = 5 * time.Second

// A failoverFinder helps a client to reach the new primary after a failover.
//
// By itself, go-redis looks for a Cluster's new primary only when it is about to resend a command,
// or once a minute. It also discards a connection to the old primary only when a command fails
// on it. A server that is down gets one probe a second, so 15 idle connections would take 15 s.
type failoverFinder struct {
	client redis.UniversalClient

	mu       sync.Mutex
	nextTest map[string]time.Time // by the server's address, as in serverOf
}

// callFailed takes the steps that a failover needs, if err could come from one. It does not block.
func (f *failoverFinder) callFailed(ctx context.Context, key string, err error) {
	// If ctx has ended, the call has timed out, whether or not its caller is still there.
	dropped := ctx.Err() == nil && errors.Is(err, storeguard.CallOf(ctx).Caller().Err())
	if dropped || errors.Is(err, storeguard.ErrForeignData) {
		return
	}
	if cluster, ok := f.client.(*redis.ClusterClient); ok {
		cluster.ReloadState(ctx)
	}
	// An error reply shows that the connection is sound, unless it comes from a demoted primary.
	var reply redis.Error
	if errors.As(err, &reply) && !redis.IsReadOnlyError(err) {
		return
	}
	if server, addr := serverOf(f.client, key); server != nil && f.testIsDue(addr) {
		go testIdleConnections(server)
	}
}

// testIsDue lets each server's connections be tested once in each ProbeInterval.
func (f *failoverFinder) testIsDue(addr string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	now := time.Now()
	if now.Before(f.nextTest[addr]) {
		return false
	}
	if f.nextTest == nil {
		f.nextTest = map[string]time.Time{}
	}
	f.nextTest[addr] = now.Add(storeguard.ProbeInterval)
	return true
}

// testIdleConnections sends as many commands at once as server has idle connections, so that
// go-redis discards the bad ones. The command changes nothing, since its key does not exist. It
// is a write all the same, which a demoted primary refuses.
func testIdleConnections(server redis.UniversalClient) {
	ctx, cancel := context.WithTimeout(context.Background(), connectionTestTimeout)
	defer cancel()
	absentKey := "retryquota:1:absent:" + rand.Text()
	emptyWrite := func() redis.Cmder { return sentOnce{redis.NewCmd(ctx, "set", absentKey, "", "xx")} }

	var wg sync.WaitGroup
	pool := server.PoolStats()
	for range pool.IdleConns {
		wg.Go(func() { _ = server.Process(ctx, emptyWrite()) })
	}
	if pipelinePool := pool.PipelineStats; pipelinePool != nil {
		for range pipelinePool.IdleConns {
			wg.Go(func() { pipeline(ctx, server, emptyWrite()) })
		}
	}
	wg.Wait()
}

// serverOf returns the client and the address of key's server on a Cluster or Ring, or nil while
// that is unknown. Any other client is returned itself, without an address. It does not block.
func serverOf(client redis.UniversalClient, key string) (_ redis.UniversalClient, addr string) {
	var server *redis.Client
	switch client := client.(type) {
	case *redis.ClusterClient:
		// A context that has ended keeps the client from fetching slots that it does not know yet.
		ended, cancel := context.WithCancel(context.Background())
		cancel()
		server, _ = client.MasterForKey(ended, key)
	case *redis.Ring:
		server, _ = client.GetShardClientForKey(key)
	default:
		return client, ""
	}
	if server == nil {
		return nil, ""
	}
	return server, server.Options().Addr
}
