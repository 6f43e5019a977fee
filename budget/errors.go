package budget

import (
	"errors"
	"fmt"
	"time"

	"github.com/retryquota/retryquota/internal/saturate"
)

// ErrTooCostly reports a cost that no wait could ever meet.
var ErrTooCostly = errors.New("rate: the cost is above the limit")

// An ExhaustedError reports that a limiter has no room now. It is returned by value.
type ExhaustedError struct {
	// RetryAfter is rounded up, so it suffices unless others take the room first.
	RetryAfter time.Duration
}

// Error returns a line such as "rate: exhausted, retry in 3s". The wait is rounded
// up, to whole milliseconds below a second and to whole seconds from there on.
func (e ExhaustedError) Error() string {
	unit := time.Second
	if e.RetryAfter < time.Second {
		unit = time.Millisecond
	}
	return fmt.Sprintf("rate: exhausted, retry in %v", saturate.AddDuration(max(e.RetryAfter, 0), unit-1).Truncate(unit))
}
