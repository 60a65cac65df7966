package registry

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// MaxEventPage is the largest Limit of an EventQuery, and the default.
const MaxEventPage = 1000

// EventQuery selects events. Zero fields select all.
type EventQuery struct {
	// Since is inclusive, and Until is not.
	Since, Until time.Time
	// Engine also selects the cordons of that engine's hosts. Neither hides the registry's outages.
	Engine, Host string
	Kinds        []engine.FleetEventKind
	NewestFirst  bool
	// Cursor is that of the page before, which had the same order.
	Cursor string
	// Limit may be passed by two, as the events of one write stay on one page.
	Limit int

	// cordons are the events of those that held for Engine.
	cordons map[*engine.FleetEvent]bool
}

func (q *EventQuery) overlaps(since, until time.Time) bool {
	return !until.Before(q.Since) && (q.Until.IsZero() || since.Before(q.Until))
}

func (q *EventQuery) fits(e *engine.FleetEvent) bool {
	subject := (q.Engine == "" || e.Engine == q.Engine || slices.Contains(e.Engines, q.Engine) || q.cordons[e]) &&
		(q.Host == "" || slices.Contains(e.Hosts, q.Host))
	return (subject || e.Kind == engine.KindOutage) && (len(q.Kinds) == 0 || slices.Contains(q.Kinds, e.Kind)) &&
		q.overlaps(e.At, cmp.Or(e.Until, e.At))
}

// Events returns a page of what has happened in a namespace. Its refusal is CodeInvalid, for the cursor.
func (r *Registry) Events(namespace string, q EventQuery, c Consistency) (engine.FleetEvents, Freshness, error) {
	var (
		log, own view.EventLog
		current  *view.Boot
	)
	freshness, err := r.reader.read(c, func(s *view.EtcdState) error {
		log, own = s.Events[namespace], s.Events[store.OwnEvents]
		if q.Engine != "" {
			current = s.Boot(store.Ref{Namespace: namespace, Name: q.Engine})
		}
		return nil
	})
	if err != nil {
		return engine.FleetEvents{}, freshness, err
	}
	if q.Engine != "" {
		q.cordons = cordonsOf(q.Engine, current, log.Batches)
	}
	page, err := pageOf(interleave(log.Batches, own.Batches), q)
	horizon := store.Now().Add(-r.opts.EventRetention)
	if asked := cmp.Or(q.Since, q.Until); !asked.IsZero() && asked.Before(horizon) {
		page.Gaps = append(page.Gaps, engine.EventGap{Cause: engine.GapAge, Until: horizon})
	}
	for _, gap := range slices.Concat(log.Gaps, own.Gaps) {
		if (q.Engine == "" || gap.Engine == "" || gap.Engine == q.Engine) && q.overlaps(gap.Since, gap.Until) {
			page.Gaps = append(page.Gaps, gap)
		}
	}
	return page, freshness, err
}

func byRevision(b *store.EventBatch, revision int64) int { return cmp.Compare(b.Revision, revision) }

// interleave puts a few batches among many, in the order of their commits.
func interleave(many, few []*store.EventBatch) []*store.EventBatch {
	if len(few) == 0 {
		return many
	}
	all := make([]*store.EventBatch, 0, len(many)+len(few))
	for _, batch := range few {
		before, _ := slices.BinarySearchFunc(many, batch.Revision, byRevision)
		all, many = append(append(all, many[:before]...), batch), many[before:]
	}
	return append(all, many...)
}

// cordonsOf returns the events of the cordons that were set or lifted while an engine was on the host, or stood when it came.
// The current boot, which may be nil, has the hosts that its events have no room for, or lost.
func cordonsOf(name string, current *view.Boot, batches []*store.EventBatch) map[*engine.FleetEvent]bool {
	held, standing := map[*engine.FleetEvent]bool{}, map[string]*engine.FleetEvent{}
	var hosts []string
	for _, batch := range batches {
		for i := range batch.Events {
			switch e := &batch.Events[i]; {
			case e.Engine == name:
				hosts = e.Hosts
				for _, host := range hosts {
					held[standing[host]] = true
				}
			case e.Kind == engine.KindCordoned || e.Kind == engine.KindUncordoned:
				host := e.Hosts[0]
				held[e] = slices.Contains(hosts, host) ||
					current != nil && e.At.After(current.Summary.StartedAt) && view.HasSorted(current.AllHosts, host)
				standing[host] = e
				if e.Kind == engine.KindUncordoned {
					delete(standing, host)
				}
			}
		}
	}
	return held
}

func pageOf(batches []*store.EventBatch, q EventQuery) (engine.FleetEvents, error) {
	page := engine.FleetEvents{Cursor: q.Cursor}
	if len(batches) > 0 {
		page.KeptSince = batches[0].Events[0].At
	}
	batches, err := beyondCursor(batches, q.Cursor, q.NewestFirst)
	if err != nil || len(batches) == 0 {
		return page, err
	}
	q.Host, q.Limit = engine.CanonicalHost(q.Host), min(cmp.Or(q.Limit, MaxEventPage), MaxEventPage)
	inOrder := slices.All(batches)
	if q.NewestFirst {
		inOrder = slices.Backward(batches)
	}
	var last *store.EventBatch
	for _, batch := range inOrder {
		from := len(page.Events)
		for i := range batch.Events {
			if q.fits(&batch.Events[i]) {
				page.Events = append(page.Events, batch.Events[i])
			}
		}
		if from >= q.Limit && len(page.Events) > from {
			page.Events, page.More = page.Events[:from], true
			break
		}
		if q.NewestFirst {
			slices.Reverse(page.Events[from:])
		}
		last = batch
	}
	page.Cursor = fmt.Sprintf(cursorFormat, last.Revision, last.At().UnixMilli())
	return page, nil
}

// A cursor has a batch's revision and time.
const cursorFormat = "%d-%d"

// beyondCursor returns the batches after the cursor's, or those before it. If that one is gone,
// it goes by the time, as revisions start again when etcd is wiped or restored.
func beyondCursor(batches []*store.EventBatch, cursor string, before bool) ([]*store.EventBatch, error) {
	if cursor == "" {
		return batches, nil
	}
	var revision, ms int64
	if _, err := fmt.Sscanf(cursor, cursorFormat, &revision, &ms); err != nil || cursor != fmt.Sprintf(cursorFormat, revision, ms) {
		return nil, engine.Errorf(engine.CodeInvalid, "cursor is %.140q: want the cursor of an earlier page", cursor)
	}
	at, found := slices.BinarySearchFunc(batches, revision, byRevision)
	after := at + 1
	if !found || batches[at].At().UnixMilli() != ms {
		at = slices.IndexFunc(batches, func(b *store.EventBatch) bool { return b.At().UnixMilli() >= ms })
		if at < 0 {
			at = len(batches)
		}
		after = at
	}
	if before {
		return batches[:at], nil
	}
	return batches[after:], nil
}
