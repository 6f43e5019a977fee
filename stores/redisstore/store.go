// Package redisstore shares a sliding window ([Store]) or a retry quota ([Quota])
// between processes, through Redis or Valkey: a single server, Sentinel or Cluster.
//
// Each decision is one atomic script, on the server's clock. Concurrent callers share
// round trips. Every key that it writes starts with "retryquota:1:" and expires.
package redisstore

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/stores/internal/batch"
	"github.com/retryquota/retryquota/stores/internal/windowkey"
	"github.com/retryquota/retryquota/window"
)

//go:embed window.lua
var windowSource string

var windowScript = redis.NewScript(windowSource)

// maxExact is the largest whole number that Lua counts up to.
const maxExact uint64 = 1<<53 - 1

// foreignReply is a script's answer about a key that holds someone else's data.
const foreignReply = "foreign"

// A Store is a [window.Store] on Redis. It is safe for concurrent use.
//
// Its buckets are rounded up to whole microseconds, and limits above 2^53-1 count as that.
type Store struct {
	client redis.UniversalClient
	queue  batch.Queue[windowID, uint, window.Decision]
}

// A windowID is what the requests that one script call decides have in common.
type windowID struct {
	key  string // as stored
	rule window.Request
}

type windowGroup = batch.Group[windowID, uint, window.Decision]

// New returns a Store that uses client, which stays the caller's to close.
func New(client redis.UniversalClient) *Store {
	s := &Store{client: client}
	s.queue.MaxKeys, s.queue.Send = 256, s.send
	return s
}

// Take implements [window.Store].
func (s *Store) Take(ctx context.Context, req window.Request) (window.Decision, error) {
	limit := uint(min(uint64(req.Limit), maxExact))
	if req.Cost > limit {
		return window.Decision{}, budget.ErrTooCostly
	}
	n, width := req.Buckets()
	width = (width + time.Microsecond - 1).Truncate(time.Microsecond)
	rule := window.Request{Limit: limit, Per: time.Duration(n) * width, Weighted: req.Weighted}
	return s.queue.Do(ctx, windowID{windowkey.Of(req), rule}, req.Cost)
}

func (s *Store) send(ctx context.Context, groups []*windowGroup) {
	if len(groups) == 1 {
		g := groups[0]
		decide(g, windowScript.Run(ctx, s.client, []string{g.Key.key}, arguments(g)...))
		return
	}
	if unknown := s.pipeline(ctx, groups, windowScript.EvalSha); len(unknown) > 0 {
		s.pipeline(ctx, unknown, windowScript.Eval)
	}
}

// pipeline decides groups in one round trip. It returns those whose server did not
// know the script.
func (s *Store) pipeline(ctx context.Context, groups []*windowGroup,
	eval func(context.Context, redis.Scripter, []string, ...any) *redis.Cmd,
) (unknown []*windowGroup) {
	pipe, replies := s.client.Pipeline(), make([]*redis.Cmd, len(groups))
	for i, g := range groups {
		replies[i] = eval(ctx, pipe, []string{g.Key.key}, arguments(g)...)
	}
	_, _ = pipe.Exec(ctx) // each reply has its own error
	for i, g := range groups {
		if decide(g, replies[i]); g.Err != nil && redis.HasErrorPrefix(g.Err, "NOSCRIPT") {
			unknown = append(unknown, g)
		}
	}
	return unknown
}

func arguments(g *windowGroup) []any {
	n, width := g.Key.rule.Buckets()
	args := append(make([]any, 0, 3+len(g.Jobs)), n, width.Microseconds(), g.Key.rule.Limit)
	for _, cost := range g.Jobs {
		args = append(args, cost)
	}
	return args
}

// decide replays g's requests on the counts that the script found, at the server's time.
func decide(g *windowGroup, cmd *redis.Cmd) {
	reply, err := cmd.Text()
	if g.Err = err; err != nil {
		return
	}
	secText, rest, _ := strings.Cut(reply, " ")
	usecText, found, _ := strings.Cut(rest, " ")
	var counts window.Counts
	if reply == foreignReply || found != "" && counts.UnmarshalText([]byte(found)) != nil {
		g.Err = windowkey.Foreign(g.Key.key)
		return
	}
	sec, err1 := strconv.ParseInt(secText, 10, 64)
	usec, err2 := strconv.ParseInt(usecText, 10, 64)
	if err := errors.Join(err1, err2); err != nil {
		g.Err = fmt.Errorf("redisstore: reading the server's time: %w", err)
		return
	}
	now, req := time.Unix(sec, usec*1000), g.Key.rule
	g.Results = make([]window.Decision, len(g.Jobs))
	for i, cost := range g.Jobs {
		req.Cost = cost
		g.Results[i] = counts.Take(req, now)
	}
}
