package registry

import (
	"cmp"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// The default budgets of a process that has the memory for them.
const (
	fullViewBytes     = 2 << 30
	fullInFlightBytes = 1 << 30
	fullCacheBytes    = 256 << 20
)

// MemoryLimit returns what the process may use: the least of its cgroup's limit, the machine's memory and GOMEMLIMIT.
func MemoryLimit() int64 {
	limit := debug.SetMemoryLimit(-1) // This only reads it.
	for _, read := range []memlimit.Provider{memlimit.FromCgroup, memlimit.FromSystem} {
		if bytes, err := read(); err == nil {
			limit = min(limit, int64(bytes))
		}
	}
	return limit
}

// withBudgets fills in the budgets of memory. Together they take at most half of
// the limit, since connections, etcd and garbage need the rest.
func (o Options) withBudgets(limit int64) Options {
	const mebibyte = 1 << 20
	part := min(float64(limit)/2/(fullViewBytes+fullInFlightBytes+fullCacheBytes), 1)
	scaled := func(full float64) int64 { return max(int64(full*part/mebibyte), 1) * mebibyte }
	o.MaxViewBytes = cmp.Or(o.MaxViewBytes, scaled(fullViewBytes))
	o.MaxInFlightBytes = cmp.Or(o.MaxInFlightBytes, scaled(fullInFlightBytes))
	o.CacheBytes = cmp.Or(o.CacheBytes, scaled(fullCacheBytes))
	return o
}
