// Package testheap measures memory for tests.
package testheap

import "runtime"

// Live returns the bytes on the heap that survive a collection.
func Live() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
