package registry

import (
	"cmp"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	pastBoots = 32
	// pastBytes cuts the history of a very wide engine shorter.
	pastBytes    = 128 << 10
	retiredBoots = 512
)

// successorRecord returns the record of a new boot that takes over from b.
func successorRecord(b *view.Boot, next engine.Boot, spec engine.Spec, retention time.Duration) *store.Record {
	old, now := b.Record, store.Now()
	last := historyEntry(b)
	if last.Reason == "" {
		last.EndedAt, last.Reason = now, engine.ReasonSuperseded
	}
	last.SupersededBy = next.BootID
	if len(last.Hosts) == 0 { // It had no workers, and its endpoint is about to be forgotten.
		last.Hosts = b.Summary.ListenHosts()
	}
	rec := &store.Record{
		Boot: next, Spec: spec, Addresses: lastAddresses(b),
		Past:    recent(slices.Concat([]engine.Boot{last}, old.Past), now.Add(-retention)),
		Retired: slices.Concat(retiredID(last.BootID), old.Retired[:min(len(old.Retired), (retiredBoots-1)*engine.RetiredIDBytes)]),
	}
	rec.LastTenure = old.LastTenure
	if !old.Provisional {
		rec.LastTenure = new(old.TenureWith(store.ReleaseOf(&old.Spec)))
	}
	if old.Drain != nil && old.Drain.Sticky {
		rec.Drain = old.Drain
	}
	return rec
}

// lastAddresses returns the record's addresses with all that b, which is about to end, has now.
func lastAddresses(b *view.Boot) []store.Addresses {
	rec := *b.Record
	rememberAddresses(&rec, func(yield func(string, int)) { addressesOf(b, yield) })
	return rec.Addresses
}

// historyEntry describes b as its history does.
func historyEntry(b *view.Boot) engine.Boot {
	a := b.Record.Boot
	a.Revision = b.Summary.Model.Revision
	a.Hosts = view.Distinct(slices.Concat(a.Hosts, b.Hosts))
	a.EngineIDs = view.Distinct(slices.Concat(a.EngineIDs, b.EngineIDs))
	if b.Summary.State == engine.Down {
		a.EndedAt, a.Reason = cmp.Or(a.EndedAt, b.DownAt), b.Summary.Reason
	}
	return a
}

// recent bounds a history by count, size and age.
func recent(past []engine.Boot, since time.Time) []engine.Boot {
	size := 0
	for i, b := range past {
		for _, s := range slices.Concat(b.Hosts, b.EngineIDs) {
			size += len(s)
		}
		if i == pastBoots || i > 0 && size > pastBytes || b.EndedAt.Before(since) {
			return past[:i]
		}
	}
	return past
}

func retiredID(bootID string) []byte {
	digest := store.DigestOf([]byte(bootID))
	return digest[:engine.RetiredIDBytes]
}

// isRetired reports whether a boot is one of the last retiredBoots that the name has had.
func isRetired(rec *store.Record, bootID string) bool {
	id := retiredID(bootID)
	for known := range slices.Chunk(rec.Retired, engine.RetiredIDBytes) {
		if slices.Equal(known, id) {
			return true
		}
	}
	return false
}

// remember keeps in the record what must outlive the leases.
func remember(rec *store.Record, r view.RankSet) {
	rec.Version, rec.Replicas, rec.Boot.Hosts, rec.Boot.EngineIDs = r.Version, r.Replicas, r.Hosts, r.EngineIDs
	rememberAddresses(rec, func(yield func(string, int)) { workerAddresses(r.Workers, yield) })
}

// endedRecord returns a copy of b's record in which the boot is over for good.
func endedRecord(b *view.Boot, reason string) *store.Record {
	rec := *b.Record
	rec.Addresses = lastAddresses(b)
	if len(b.Replicas) > len(rec.Replicas) {
		remember(&rec, b.RankSet)
	}
	rec.Boot.Reason, rec.Boot.EndedAt = reason, store.Now()
	if b.Summary.State == engine.Down && reason == engine.ReasonEvicted {
		rec.Boot.EndedAt, rec.Boot.EvictedAt = b.DownAt, store.Now()
	}
	if rec.Drain != nil && !rec.Drain.Sticky {
		rec.Drain = nil
	}
	rec.Cordon, rec.Leases = nil, nil
	return &rec
}
