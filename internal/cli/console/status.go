package console

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/kvregistry/kvregistry/engine"
)

// Status writes the status of one replica and its etcd.
func (p *Printer) Status(s *engine.Status) {
	size := func(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }
	health := "settled"
	if !s.Settled {
		health = "UNSETTLED" + unlessZero(": %s", s.UnsettledReason)
	}
	if s.StaleSeconds > 0 {
		health += ", STALE for " + shortDuration(time.Duration(s.StaleSeconds*float64(time.Second)))
	}
	var engines []string
	for _, state := range slices.Backward(engine.States()) {
		engines = append(engines, unlessZero("%d "+string(state), s.Engines[state]))
	}
	p.field("Registry", joinNonEmpty("version "+s.Version, fmt.Sprint("format ", s.Format)+unlessZero(" (%d is stored)", s.StoredFormat),
		"up "+shortDuration(time.Since(s.StartedAt)), count(s.Replicas, "replica")))
	p.field("State", health)
	p.field("Engines", cmp.Or(joinNonEmpty(engines...), "none"))
	p.field("Holding", joinNonEmpty(count(s.Workers, "worker"), count(s.Leases, "lease"), count(s.Watchers, "watcher")))
	c := s.Cache
	p.field("Cache", fmt.Sprintf("%d of %d entries, %s of %s, %d hits, %d misses", c.Entries, c.MaxEntries, size(c.Bytes),
		size(c.MaxBytes), c.Hits, c.Misses))

	e := s.Etcd
	p.field("etcd", joinNonEmpty(unlessZero("version %s", e.Version), either(e.Embedded, "embedded", "external"),
		either(e.Members > 0, count(e.Members, "member"), ""), either(e.Quorum, "has quorum", "NO QUORUM")))
	if e.SizeBytes > 0 {
		quota := ""
		if e.QuotaBytes > 0 {
			quota = fmt.Sprintf("%d%% of the quota of %s", 100*e.SizeBytes/e.QuotaBytes, size(e.QuotaBytes))
		}
		p.field("Space", joinNonEmpty(size(e.SizeBytes)+" on disk", size(e.InUseBytes)+" in use", quota))
	}
	if e.Revision > 0 {
		p.field("Revision", joinNonEmpty(fmt.Sprint(e.Revision),
			cmp.Or(unlessZero("compacted to %d", max(e.CompactedRevision, 0)), "never compacted")))
	}
	p.field("Alarms", strings.Join(e.Alarms, ", "))
	p.field("Error", e.Error)
}
