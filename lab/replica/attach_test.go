package replica

import (
	"context"
	"fmt"
	"net/http"
	"testing"

	"github.com/retryquota/retryquota/retry"
)

func TestWhatAttachRetires(t *testing.T) {
	for _, tt := range []struct {
		reason, code string
		http2, keep  bool
		want         int64
	}{
		{"a Transient status", "ServiceUnavailable", false, false, 1},
		{"a throttle with the same status", "SlowDown", false, false, 0},
		{"HTTP/2", "ServiceUnavailable", true, false, 0},
		{"KeepConnections", "ServiceUnavailable", false, true, 0},
	} {
		s := newService(t, tt.http2, 0, func(_, _ int64, w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusServiceUnavailable)
			fmt.Fprintf(w, `{"__type":%q}`, tt.code)
		})
		var retired int64
		send := attached(func(o *retry.StandardOptions) {
			o.MaxAttempts, o.KeepConnections = 1, tt.keep
			o.Observe = func(_ context.Context, e retry.Event) {
				if e.Outcome == retry.Retired {
					retired++
				}
			}
		})(nil, s)
		for range 5 {
			send(t.Context())
		}
		if retired != tt.want || s.conns.Load() != 1+tt.want {
			t.Errorf("%s: %d retirements, and %d connections", tt.reason, retired, s.conns.Load())
		}
		s.stop()
	}
}
