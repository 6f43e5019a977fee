package replica

import (
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// One caller's HTTP/2 connection stops answering, as when a NAT forgets it.
func TestSilentConnection(t *testing.T) {
	timeout := time.Second
	if *full {
		timeout = 2 * time.Second
	} else {
		t.Parallel()
	}
	attemptTimeout := func(o *retry.StandardOptions) { o.AttemptTimeout = timeout }
	const giveUp = 4 // calls lost in a row
	var runs sync.WaitGroup
	for name, tt := range map[string]struct {
		client        *http.Client
		clientTimeout time.Duration
		least, most   int
	}{
		"AttemptTimeout":      {retrying(nil, attemptTimeout), 0, 0, 0},
		"http.Client.Timeout": {retrying(nil), timeout, 2, 3},
		"KeepConnections":     {retrying(nil, keepConnections), timeout, giveUp, giveUp},
	} {
		runs.Go(func() {
			s := newService(t, true, 0, func(_, _ int64, w http.ResponseWriter, _ *http.Request) { answer(w, http.StatusOK) })
			defer s.stop()
			send := calling(tt.client, false, s.URL)
			if !send(t.Context()) {
				t.Errorf("%s: the first call failed", name)
			}
			tt.client.Timeout = tt.clientTimeout
			s.silentBelow.Store(s.conns.Load())
			lost := 0
			for lost < giveUp && !send(t.Context()) {
				lost++
			}
			t.Logf("%s: %d calls lost in a row", name, lost)
			if lost < tt.least || lost > tt.most {
				t.Errorf("%s: want %d to %d", name, tt.least, tt.most)
			}
		})
	}
	runs.Wait()
}
