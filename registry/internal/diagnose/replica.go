package diagnose

import (
	"fmt"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
)

// lowDisk is the spare disk below which the store counts as filling. A large fleet writes that much in minutes.
const lowDisk = 512 << 20

// Replica returns the findings that hold in every namespace. stale is how long etcd has been away.
func Replica(usage admission.StoreUsage, stale time.Duration) (findings []engine.Finding) {
	filling := func(full bool, detail, advice string) {
		f := engine.Finding{Code: storeFilling, Severity: engine.SeverityWarning, Detail: detail, Advice: advice}
		if full {
			f.Severity, f.Detail = engine.SeverityCritical, detail+", so no engine can register"
		}
		findings = append(findings, f)
	}
	switch {
	case usage.Quota == 0:
	case usage.InUse >= usage.Quota/4*3:
		filling(usage.QuotaLeft() <= 0, fmt.Sprintf("etcd uses %d%% of its quota", 100*usage.InUse/usage.Quota),
			"Raise the quota, or compact and defragment an external etcd.")
	case usage.InUse+usage.Copies() >= usage.Quota/4*3:
		filling(false, fmt.Sprintf("etcd uses %d%% of its quota, and may need %d%% more to compact",
			100*usage.InUse/usage.Quota, 100*usage.Copies()/usage.Quota), "Raise the quota to three times the worker data or more.")
	case usage.File >= usage.Quota/10*9:
		filling(false, fmt.Sprintf("etcd's file has grown to %d%% of its quota, which leaves busy namespaces less room", 100*usage.File/usage.Quota),
			"Raise the quota, or defragment an external etcd.")
	}
	if usage.Uncompacted {
		filling(false, "etcd has never been compacted, so it will fill its quota", "Run etcd with `--auto-compaction-retention=10m`.")
	}
	if usage.Estimated {
		filling(false, "etcd does not tell this user its size, so it could fill unseen", "Upgrade etcd to 3.6.11 or later.")
	}
	if usage.OnDisk && usage.Disk < lowDisk {
		filling(usage.Disk <= 0, fmt.Sprintf("the disk of the data directory has %d MiB to spare", max(usage.Disk, 0)>>20),
			"Free some of that disk.")
	}
	if stale > 0 {
		findings = append(findings, engine.Finding{
			Code: withoutEtcd, Severity: engine.SeverityWarning,
			Detail: "this replica cannot reach etcd, so it hears of no restart or crash",
			Advice: "`kvregistry status` shows what the replica knows of etcd.",
		})
	}
	return findings
}

// Overload returns the finding for so many replicas that shed load, if there are any.
func Overload(shedding, replicas int) []engine.Finding {
	if shedding == 0 {
		return nil
	}
	return []engine.Finding{{
		Code: overloaded, Severity: engine.SeverityWarning,
		Detail: fmt.Sprintf("%d of %d replicas refused requests in the last minute for lack of CPU, so as to keep up with renewals",
			shedding, replicas),
		Advice: "Give the replicas more CPU, or add one. `kvregistry_requests_shed_total` shows which replica, and what it refuses.",
	}}
}
