package registry

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// enginesWithGaps bounds the engines that have a gap of their own in a namespace. The rest share one.
const enginesWithGaps = 16

// surplusEvents returns what must go from each log, being too old or too much.
// All events together get an eighth of MaxViewBytes, and only the largest logs are cut for that.
func surplusEvents(logs map[string]view.EventLog, opts *Options, now time.Time) (cuts []store.EventCut) {
	bySize := slices.SortedFunc(maps.Keys(logs), func(a, b string) int { return cmp.Compare(logs[a].Bytes, logs[b].Bytes) })
	left := opts.MaxViewBytes / 8
	for i, namespace := range bySize {
		log := logs[namespace]
		cut, kept := cutLog(log, opts.MaxEvents, left/int64(len(bySize)-i), now.Add(-opts.EventRetention))
		left -= kept
		if len(cut.IDs) > 0 || len(cut.Gaps) != len(log.Gaps) {
			cut.Namespace = namespace
			cuts = append(cuts, cut)
		}
	}
	return cuts
}

// cutLog also returns the bytes that are left.
func cutLog(log view.EventLog, most int, share int64, horizon time.Time) (cut store.EventCut, bytes int64) {
	cut.Gaps = slices.DeleteFunc(slices.Clone(log.Gaps), func(g engine.EventGap) bool { return g.Until.Before(horizon) })
	count, bytes := len(log.Batches), log.Bytes
	drop := func(b *store.EventBatch) {
		cut.IDs, count, bytes = append(cut.IDs, b.ID), count-1, bytes-view.BatchBytes(b)
	}
	for count > 0 && log.Batches[len(cut.IDs)].At().Before(horizon) {
		drop(log.Batches[len(cut.IDs)])
	}
	if count <= most && bytes <= share {
		return cut, bytes
	}
	// A hundredth more goes, so that a full log is not gone through for each new event.
	most, share = most-most/100, share-share/100
	for _, b := range expendableFirst(log.Batches[len(cut.IDs):]) {
		if count <= most && bytes <= share {
			break
		}
		drop(b)
		cut.Gaps = widen(cut.Gaps, b)
	}
	return cut, bytes
}

// expendableFirst orders batches so that a crash loop or a flapping feed pushes out its own past, and then the rest
// of the routine, and what operators did last. Each part has its oldest first.
func expendableFirst(batches []*store.EventBatch) []*store.EventBatch {
	var noise, routine, lasting []*store.EventBatch
	newer := map[string]int{}
	for _, b := range slices.Backward(batches) {
		switch e := &b.Events[len(b.Events)-1]; {
		case isLasting(e) && len(lasting) <= len(batches)/2:
			lasting = append(lasting, b)
		case newer[e.Engine+e.Router] > len(batches)/10:
			noise = append(noise, b)
		default:
			routine = append(routine, b)
			newer[e.Engine+e.Router]++
		}
	}
	ordered := slices.Concat(lasting, routine, noise)
	slices.Reverse(ordered)
	return ordered
}

// isLasting reports whether an event is an operator's act that outlives a boot.
func isLasting(e *engine.FleetEvent) bool {
	acts := []engine.FleetEventKind{engine.KindCordoned, engine.KindUncordoned, engine.KindEvicted, engine.KindUndrained}
	return e.Sticky || slices.Contains(acts, e.Kind)
}

// widen makes the gaps cover a batch.
func widen(gaps []engine.EventGap, b *store.EventBatch) []engine.EventGap {
	name := b.Events[len(b.Events)-1].Engine
	find := func() int { return slices.IndexFunc(gaps, func(g engine.EventGap) bool { return g.Engine == name }) }
	if find() < 0 && len(gaps) >= enginesWithGaps {
		name = ""
	}
	i := find()
	if i < 0 {
		return append(gaps, engine.EventGap{Cause: engine.GapRoom, Engine: name, Since: b.Events[0].At, Until: b.At()})
	}
	gaps[i].Since = slices.MinFunc([]time.Time{gaps[i].Since, b.Events[0].At}, time.Time.Compare)
	gaps[i].Until = slices.MaxFunc([]time.Time{gaps[i].Until, b.At()}, time.Time.Compare)
	return gaps
}
