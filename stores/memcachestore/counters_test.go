package memcachestore

import (
	"testing"
	"time"
)

// Memcached's clock may read 4 when it is 5.999, and then jump to 6. A key can so expire two seconds early.
func TestExpirationAllowsForAClockThatSkips(t *testing.T) {
	for _, ttl := range []time.Duration{210 * time.Millisecond, time.Second, 1999 * time.Millisecond, 63 * time.Second} {
		shortestLife := time.Duration(expiration(time.Now(), ttl)-2) * time.Second
		if shortestLife < ttl {
			t.Errorf("a key for %v may last only %v", ttl, shortestLife)
		}
	}
}
