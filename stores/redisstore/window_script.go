package redisstore

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/stores/internal/windowkey"
	"github.com/retryquota/retryquota/window"
)

// sentOnce is a command that go-redis does not send again when its reply is lost, since it
// may have counted. It still follows a Cluster's redirections.
type sentOnce struct{ *redis.Cmd }

func (sentOnce) NoRetry() bool { return true }

func (s *Store) send(ctx context.Context, groups []*windowGroup) {
	if unknown := s.run(ctx, groups, "evalsha", windowScript.Hash()); len(unknown) > 0 {
		s.run(ctx, unknown, "eval", preludeSource+windowSource)
	}
}

// run decides groups in one round trip, with a script call for each. It returns those whose
// server did not know the script.
func (s *Store) run(ctx context.Context, groups []*windowGroup, command, script any) (unknown []*windowGroup) {
	calls := make([]redis.Cmder, len(groups))
	for i, g := range groups {
		n, width := inMicroseconds(g.Key).Buckets()
		args := append(make([]any, 0, 7+len(g.Jobs)), command, script, 1, windowkey.Of(g.Key), n, width.Microseconds(), g.Key.Limit)
		for _, cost := range g.Jobs {
			args = append(args, cost)
		}
		calls[i] = sentOnce{redis.NewCmd(ctx, args...)}
		calls[i].SetFirstKeyPos(3)
	}
	// Each call gets its own reply or error.
	if len(calls) == 1 {
		_ = s.client.Process(ctx, calls[0])
	} else {
		pipeline(ctx, s.client, calls...)
	}
	for i, g := range groups {
		g.Results, g.Err = replay(g, calls[i].(sentOnce))
		if redis.HasErrorPrefix(g.Err, "NOSCRIPT") {
			unknown = append(unknown, g)
		}
	}
	return unknown
}

// pipeline sends calls in one round trip, and gives each its reply or its error.
func pipeline(ctx context.Context, client redis.UniversalClient, calls ...redis.Cmder) {
	pipe := client.Pipeline()
	_ = pipe.BatchProcess(ctx, calls...) // this only queues them
	_, _ = pipe.Exec(ctx)
}

// inMicroseconds rounds req's buckets up to what the server's clock can tell apart.
func inMicroseconds(req window.Request) window.Request {
	n, width := req.Buckets()
	req.Per = time.Duration(n) * (width + time.Microsecond - 1).Truncate(time.Microsecond)
	return req
}

// replay decides g's requests as the script did, on the value that it found and at its time.
func replay(g *windowGroup, call sentOnce) ([]window.Decision, error) {
	reply, err := call.Text()
	if err != nil {
		return nil, err
	}
	secText, rest, _ := strings.Cut(reply, " ")
	usecText, found, _ := strings.Cut(rest, " ")
	sec, err1 := strconv.ParseInt(secText, 10, 64)
	usec, err2 := strconv.ParseInt(usecText, 10, 64)
	if err := errors.Join(err1, err2); err != nil {
		return nil, fmt.Errorf("redisstore: reading the server's time: %w", err)
	}
	var counts window.Counts
	if found != "" && counts.UnmarshalText([]byte(found)) != nil {
		return nil, windowkey.Foreign(windowkey.Of(g.Key))
	}
	req, decisions := inMicroseconds(g.Key), make([]window.Decision, len(g.Jobs))
	for i, cost := range g.Jobs {
		req.Cost = cost
		decisions[i] = counts.Take(req, time.Unix(sec, usec*1000))
	}
	return decisions, nil
}
