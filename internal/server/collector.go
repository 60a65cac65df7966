package server

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// leastHeadroom keeps a small server from collecting all the time.
const leastHeadroom = 48 << 20

// PaceCollector sets the process's garbage collection, from now on, by the memory
// that a collection must scan. Go would double the whole heap, though the cache
// is bytes that cost nothing to mark. It does nothing if GOGC is set.
func PaceCollector() {
	if os.Getenv("GOGC") == "" {
		pace(100)
	}
}

func pace(percent int) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/total:bytes"}}
	metrics.Read(samples)
	// A change stops the world, so small ones are left out.
	if want := headroomPercent(samples[0].Value.Uint64(), samples[1].Value.Uint64()); max(want-percent, percent-want) > percent/10 {
		percent = want
		debug.SetGCPercent(percent)
	}
	// This runs again after the next collection.
	runtime.AddCleanup(new([32]byte), pace, percent)
}

func headroomPercent(live, scanned uint64) int {
	return int(min(max(100*max(scanned, leastHeadroom)/max(live, 1), 10), 400))
}
