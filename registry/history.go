package registry

import (
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	pastBoots = 32
	// pastBytes cuts the history of a very wide engine shorter.
	pastBytes    = 128 << 10
	retiredBoots = 512
	retiredSize  = 8
)

// succeed returns the record of a new boot that takes over from b.
func (b *Boot) succeed(next engine.Boot, spec engine.Spec, retention time.Duration) *record {
	old, now := b.record, timestamp()
	last := b.account()
	if last.Reason == "" {
		last.EndedAt, last.Reason = now, engine.ReasonSuperseded
	}
	last.SupersededBy = next.BootID
	id := digestOf([]byte(last.BootID))
	rec := &record{
		Boot: next, Spec: spec,
		Past:    recent(slices.Concat([]engine.Boot{last}, old.Past), now.Add(-retention)),
		Retired: slices.Concat(id[:retiredSize], old.Retired[:min(len(old.Retired), (retiredBoots-1)*retiredSize)]),
	}
	if old.Drain != nil && old.Drain.Sticky {
		rec.Drain = old.Drain
	}
	return rec
}

// account is the boot as an entry of its history.
func (b *Boot) account() engine.Boot {
	a := b.record.Boot
	a.Hosts = distinct(slices.Concat(a.Hosts, b.hosts))
	a.EngineIDs = distinct(slices.Concat(a.EngineIDs, b.engineIDs))
	if b.Summary.State == engine.Down {
		a.EndedAt, a.Reason = b.downAt, b.Summary.Reason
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

func (rec *record) retired(bootID string) bool {
	id := digestOf([]byte(bootID))
	for known := range slices.Chunk(rec.Retired, retiredSize) {
		if slices.Equal(known, id[:retiredSize]) {
			return true
		}
	}
	return false
}

func (rec *record) hadEngineID(id string) bool {
	return slices.ContainsFunc(rec.Past, func(b engine.Boot) bool { return hasSorted(b.EngineIDs, id) })
}

func hasSorted(list []string, s string) bool {
	_, found := slices.BinarySearch(list, s)
	return found
}

// remember keeps in the record what must outlive the leases.
func (rec *record) remember(r roster) {
	rec.Version, rec.Replicas, rec.Boot.Hosts, rec.Boot.EngineIDs = r.version, r.replicas, r.hosts, r.engineIDs
}

// ended returns a copy of b's record in which the boot is over for good.
func (b *Boot) ended(reason string) *record {
	rec := *b.record
	if len(b.replicas) > len(rec.Replicas) {
		rec.remember(b.roster)
	}
	rec.Boot.Reason, rec.Boot.EndedAt = reason, timestamp()
	if rec.Drain != nil && !rec.Drain.Sticky {
		rec.Drain = nil
	}
	return &rec
}

func timestamp() time.Time { return time.Now().UTC().Truncate(time.Millisecond) }
