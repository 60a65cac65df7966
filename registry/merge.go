package registry

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// mergedRecord returns b's record with what an export adds to it, or nil if it adds nothing.
// b may be nil. Boots that ended before since are forgotten. The note says what a live boot kept out.
func mergedRecord(b *view.Boot, x *engine.ExportedEngine, since time.Time) (_ *store.Record, note string) {
	theirs, sticky := x.Boots[0], x.Drain != nil && x.Drain.Sticky
	endedForGood := theirs.Reason != "" && theirs.Reason != engine.ReasonExpired
	var rec store.Record
	switch {
	case b == nil && theirs.Reason != "" && theirs.EndedAt.Before(since) && !sticky:
		return nil, ""
	case b == nil:
		rec = store.Record{Boot: storedBoot(theirs), Spec: x.Spec, Provisional: x.Provisional, EndpointYielded: true}
	case b.Summary.BootID == theirs.BootID && endedForGood && b.Summary.State != engine.Down:
		rec, note = *b.Record, fmt.Sprintf("boot %s of %s was %s in the export, but it is running: evict it if it must go",
			theirs.BootID, b.Ref(), theirs.Reason)
	case b.Summary.BootID == theirs.BootID && endedForGood && !b.Summary.EndedForGood():
		rec = *endedRecord(b, theirs.Reason)
		rec.Boot = storedBoot(theirs)
	case b.Summary.BootID == theirs.BootID || theirs.Generation <= b.Summary.Generation || isRetired(b.Record, theirs.BootID):
		rec = *b.Record
	case b.Summary.State != engine.Down:
		rec, note = *b.Record, fmt.Sprintf("%s runs boot %s, which stays, though the export has the later boot %s",
			b.Ref(), b.Summary.BootID, theirs.BootID)
	default:
		rec = *successorRecord(b, storedBoot(theirs), x.Spec, store.Now().Sub(since))
		rec.Provisional, rec.EndpointYielded = x.Provisional, true
	}
	ownBoot := rec.Boot.BootID == theirs.BootID && rec.Boot.Reason == ""
	if x.Drain != nil && (sticky && (rec.Drain == nil || !rec.Drain.Sticky) || ownBoot && rec.Drain == nil) {
		rec.Drain = &store.Drain{Drain: *x.Drain, Own: x.OwnDrain}
	}
	mergeHistory(&rec, x, since)
	if b != nil && bytes.Equal(store.Marshal(&rec), store.Marshal(b.Record)) {
		return nil, note
	}
	return &rec, note
}

// storedBoot is an exported boot as a record has it. Without leases it is down, and it returns only if it registers.
func storedBoot(b engine.Boot) engine.Boot {
	b.Revision, b.SupersededBy = "", ""
	if b.Reason == engine.ReasonExpired {
		b.Reason = ""
	}
	return b
}

// mergeHistory adds the exported boots that came before the record's own, and fences them.
func mergeHistory(rec *store.Record, x *engine.ExportedEngine, since time.Time) {
	past, retired := slices.Clone(rec.Past), slices.Clone(rec.Retired)
	own := retiredID(rec.Boot.BootID)
	known := map[string]bool{string(own): true}
	for id := range slices.Chunk(retired, engine.RetiredIDBytes) {
		known[string(id)] = true
	}
	retire := func(id []byte) {
		if !known[string(id)] && len(retired) < retiredBoots*engine.RetiredIDBytes {
			known[string(id)], retired = true, append(retired, id...)
		}
	}
	for _, b := range x.Boots {
		if b.BootID == rec.Boot.BootID || b.Generation > rec.Boot.Generation {
			continue
		}
		retire(retiredID(b.BootID))
		if slices.ContainsFunc(past, func(have engine.Boot) bool { return have.BootID == b.BootID }) {
			continue
		}
		if b.Reason == "" { // It was running at the export, and has been replaced since.
			b.Reason, b.EndedAt, b.SupersededBy = engine.ReasonSuperseded, rec.Boot.StartedAt, rec.Boot.BootID
			if len(rec.Past) > 0 && rec.Past[len(rec.Past)-1].Generation > b.Generation {
				first := rec.Past[len(rec.Past)-1]
				b.EndedAt, b.SupersededBy = first.StartedAt, first.BootID
			}
		}
		past = append(past, b)
	}
	for id := range slices.Chunk(x.Retired, engine.RetiredIDBytes) {
		retire(id)
	}
	slices.SortStableFunc(past, func(a, b engine.Boot) int { return cmp.Compare(b.Generation, a.Generation) })
	sameBoot := func(a, b engine.Boot) bool { return a.BootID == b.BootID }
	// Ageing alone is no reason to write.
	if past := recent(past, since); !slices.EqualFunc(past, recent(rec.Past, since), sameBoot) {
		rec.Past = past
	}
	rec.Retired = retired
}
