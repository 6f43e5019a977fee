package redisstore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/stores/internal/windowkey"
	"github.com/retryquota/retryquota/window"
)

// foreignLine is the script's answer about a key that holds someone else's data.
const foreignLine = "!"

// A receipt names where the server keeps its answer to a flight, so that a flight which
// go-redis sends again is counted once. One flight after another uses the same receipt.
type receipt struct {
	key  string
	call uint64
}

const receiptPrefix = "retryquota:1:answer:"

func newReceipt() *receipt { return &receipt{key: receiptPrefix + rand.Text()} }

// keyBeside returns a key for r that the braces put on the same shard as a window's key.
// It has the limit in it since one flight can have that window under two limits.
func (r *receipt) keyBeside(req window.Request) string {
	return r.key + ":" + strconv.FormatUint(uint64(req.Limit), 10) + ":{" + windowkey.Of(req) + "}"
}

func (s *Store) send(ctx context.Context, f *windowFlight) {
	r := s.receipts.Get().(*receipt)
	defer s.receipts.Put(r)
	r.call++

	if s.oneServer.Load() {
		keys, args := arguments(r.key, r.call, f.Groups)
		reply := windowScript.Run(ctx, s.client, keys, args...)
		if !redis.HasErrorPrefix(reply.Err(), "CROSSSLOT") {
			decide(f.Groups, r.key, reply)
			return
		}
		s.oneServer.Store(false) // it is a cluster behind one address
	}
	if unknown := s.pipeline(ctx, r, f.Groups, windowScript.EvalSha); len(unknown) > 0 {
		s.pipeline(ctx, r, unknown, windowScript.Eval)
	}
}

// pipeline decides groups in one round trip, with a script call for each. It returns those
// whose server did not know the script.
func (s *Store) pipeline(ctx context.Context, r *receipt, groups []*windowGroup,
	eval func(context.Context, redis.Scripter, []string, ...any) *redis.Cmd,
) (unknown []*windowGroup) {
	pipe, replies, receiptKeys := s.client.Pipeline(), make([]*redis.Cmd, len(groups)), make([]string, len(groups))
	for i, g := range groups {
		receiptKeys[i] = r.keyBeside(g.Key)
		keys, args := arguments(receiptKeys[i], r.call, groups[i:i+1])
		replies[i] = eval(ctx, pipe, keys, args...)
	}
	_, _ = pipe.Exec(ctx) // each reply has its own error
	for i, g := range groups {
		decide(groups[i:i+1], receiptKeys[i], replies[i])
		if redis.HasErrorPrefix(g.Err, "NOSCRIPT") {
			unknown = append(unknown, g)
		}
	}
	return unknown
}

// arguments returns the script's KEYS and ARGV.
func arguments(receiptKey string, call uint64, groups []*windowGroup) (keys []string, args []any) {
	keys = append(make([]string, 0, 1+len(groups)), receiptKey)
	args = append(make([]any, 0, 1+4*len(groups)+len(groups[0].Jobs)), call)
	for _, g := range groups {
		n, width := inMicroseconds(g.Key).Buckets()
		keys, args = append(keys, windowkey.Of(g.Key)), append(args, n, width.Microseconds(), g.Key.Limit, len(g.Jobs))
		for _, cost := range g.Jobs {
			args = append(args, cost)
		}
	}
	return keys, args
}

// inMicroseconds rounds req's buckets up to what the server's clock can tell apart.
func inMicroseconds(req window.Request) window.Request {
	n, width := req.Buckets()
	req.Per = time.Duration(n) * (width + time.Microsecond - 1).Truncate(time.Microsecond)
	return req
}

// decide gives each group its results or its error, from the script's reply.
func decide(groups []*windowGroup, receiptKey string, reply *redis.Cmd) {
	now, found, err := parse(receiptKey, reply)
	if err == nil && len(found) != len(groups) {
		err = fmt.Errorf("redisstore: the script gave %d windows, not %d", len(found), len(groups))
	}
	for i, g := range groups {
		g.Err = err
		if err == nil {
			g.Results, g.Err = replay(g, found[i], now)
		}
	}
}

// parse returns the server's time, and the values that the script found.
func parse(receiptKey string, reply *redis.Cmd) (now time.Time, found []string, err error) {
	text, err := reply.Text()
	if err != nil {
		return now, nil, err
	}
	if text == foreignLine {
		return now, nil, windowkey.Foreign(receiptKey)
	}
	lines := strings.Split(text, "\n")
	secText, usecText, _ := strings.Cut(lines[0], " ")
	sec, err1 := strconv.ParseInt(secText, 10, 64)
	usec, err2 := strconv.ParseInt(usecText, 10, 64)
	if err := errors.Join(err1, err2); err != nil {
		return now, nil, fmt.Errorf("redisstore: reading the server's time: %w", err)
	}
	return time.Unix(sec, usec*1000), lines[1:], nil
}

// replay decides g's requests as the script did, on the value that it found.
func replay(g *windowGroup, found string, now time.Time) ([]window.Decision, error) {
	var counts window.Counts
	if found != "" && counts.UnmarshalText([]byte(found)) != nil {
		return nil, windowkey.Foreign(windowkey.Of(g.Key))
	}
	req, decisions := inMicroseconds(g.Key), make([]window.Decision, len(g.Jobs))
	for i, cost := range g.Jobs {
		req.Cost = cost
		decisions[i] = counts.Take(req, now)
	}
	return decisions, nil
}
