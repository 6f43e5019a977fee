// Package windowkey has what the stores share about a window's stored key.
package windowkey

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strconv"

	"github.com/retryquota/retryquota/window"
)

// MaxCount is the largest limit on a server. Lua's numbers are exact up to here, and
// Memcached's counters are far from wrapping around.
const MaxCount uint64 = 1<<53 - 1

// Of returns the stored key for req. The user's key is hashed, because it may be a
// secret such as an API token, and may be of any length and hold any bytes.
func Of(req window.Request) string {
	rule := ":s:"
	if req.Weighted {
		rule = ":w:"
	}
	sum := sha256.Sum256([]byte(req.Key))
	key := append(make([]byte, 0, 128), "retryquota:1:window:"...)
	key = append(strconv.AppendInt(key, int64(req.Per), 10), rule...)
	return string(hex.AppendEncode(key, sum[:]))
}

// Foreign returns the error for a stored key that holds someone else's data.
func Foreign(key string) error {
	return fmt.Errorf("%w: %s", window.ErrForeignData, key)
}
