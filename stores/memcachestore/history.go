package memcachestore

import "sync"

// maxHistories bounds a Store's memory, to about 1.5 MB.
const maxHistories = 4096

// histories remembers the counts of buckets that are over, which cannot grow any more. A
// busy key then reads all its counters once in each bucket, and otherwise only the newest.
type histories struct {
	mu    sync.Mutex
	byKey map[string]history
}

type history struct {
	bucket int64    // in which it was read, and in which it holds
	byAge  []uint64 // as in tally; never changed
}

// get returns what put was given for key in the same bucket, or nil.
func (h *histories) get(key string, bucket int64) []uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	if known := h.byKey[key]; known.bucket == bucket {
		return known.byAge
	}
	return nil
}

func (h *histories) put(key string, bucket int64, byAge []uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.byKey == nil || len(h.byKey) == maxHistories {
		h.byKey = map[string]history{}
	}
	h.byKey[key] = history{bucket, byAge}
}
