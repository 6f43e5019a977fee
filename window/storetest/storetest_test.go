package storetest_test

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/retryquota/retryquota/window"
	"github.com/retryquota/retryquota/window/storetest"
)

type takeFunc func(context.Context, window.Request) (window.Decision, error)

func (f takeFunc) Take(ctx context.Context, req window.Request) (window.Decision, error) {
	return f(ctx, req)
}

// faults has, for each check, a store that must fail it.
var faults = map[string]func(window.Store, window.Request) (window.Decision, error){
	"CountsLastAWindow": func(s window.Store, req window.Request) (window.Decision, error) {
		if req.Per < time.Second { // as if its expiry were cut to whole seconds
			s = window.NewMemoryStore()
		}
		return s.Take(context.Background(), req)
	},
	"CountsUpToTheLimit": changing(func(req *window.Request) { req.Limit++ }),
	"Atomic":             changing(func(req *window.Request) { req.Limit++ }),
	"KeysAreText":        changing(func(req *window.Request) { req.Key = strings.ReplaceAll(req.Key, " ", "_") }),
	"WindowsAreApart":    changing(func(req *window.Request) { req.Weighted = false }),
	"RefusalAddsNothing": func(s window.Store, req window.Request) (window.Decision, error) {
		d, err := s.Take(context.Background(), req)
		if !d.Allowed {
			req.Limit *= 100
			_, err = s.Take(context.Background(), req)
		}
		return d, err
	},
	"RetryAfterSuffices": func(s window.Store, req window.Request) (window.Decision, error) {
		d, err := s.Take(context.Background(), req)
		d.RetryAfter /= 1000
		return d, err
	},
}

func changing(change func(*window.Request)) func(window.Store, window.Request) (window.Decision, error) {
	return func(s window.Store, req window.Request) (window.Decision, error) {
		change(&req)
		return s.Take(context.Background(), req)
	}
}

// Run fails its test, so each faulty store gets a process of its own.
func TestEveryCheckCanFail(t *testing.T) {
	const variable = "STORETEST_FAULT"
	if fault := faults[os.Getenv(variable)]; fault != nil {
		store := window.NewMemoryStore()
		storetest.Run(t, takeFunc(func(_ context.Context, req window.Request) (window.Decision, error) { return fault(store, req) }))
		return
	}
	for check := range faults {
		name := t.Name() + "/Default/" + check
		cmd := exec.Command(os.Args[0], "-test.run="+name)
		cmd.Env = append(os.Environ(), variable+"="+check)
		if out, _ := cmd.Output(); !strings.Contains(string(out), "--- FAIL: "+name) {
			t.Errorf("a faulty store passed %s:\n%s", check, out)
		}
	}
}
