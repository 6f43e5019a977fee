package retryhttp

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// alertLifetime is how long a server's TLS alert is remembered.
const alertLifetime = time.Minute

// An alertMemory holds the TLS alert with which a server has lately turned this client away.
//
// In TLS 1.3 a client hears that its certificate is rejected only after its own handshake is
// done. net/http is writing the request by then, and often reports just that the write failed.
type alertMemory struct{ latest atomic.Pointer[alert] }

type alert struct {
	err error
	at  time.Time
}

// explain is told how each attempt ended: with the base's error, or nil for a response. It
// returns that error, and adds the remembered alert if the error may hide the same rejection.
func (m *alertMemory) explain(err error) error {
	latest := m.latest.Load()
	if err == nil {
		if latest != nil {
			m.latest.Store(nil)
		}
		return nil
	}
	var op *net.OpError
	switch {
	case errors.As(err, &op) && op.Op == "remote error":
		if retry.Classify(op) == retry.Fatal {
			m.latest.Store(&alert{op, time.Now()})
		}
	case latest != nil && time.Since(latest.at) < alertLifetime && mayHideAlert(err):
		return fmt.Errorf("%w, after an earlier %w", err, latest.err)
	}
	return err
}

func mayHideAlert(err error) bool {
	var op *net.OpError
	return errors.As(err, &op) && op.Op == "write" || errors.Is(err, net.ErrClosed) ||
		strings.Contains(err.Error(), "http2: client conn")
}
