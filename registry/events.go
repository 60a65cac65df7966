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
	Engine, Host string
	Kinds        []engine.FleetEventKind
	NewestFirst  bool
	// Cursor is that of the page before, which had the same order.
	Cursor string
	// Limit may be passed by one, as the events of one write stay on one page.
	Limit int
}

func (q *EventQuery) fits(e *engine.FleetEvent) bool {
	return (q.Engine == "" || e.Engine == q.Engine) && (len(q.Kinds) == 0 || slices.Contains(q.Kinds, e.Kind)) &&
		!e.At.Before(q.Since) && (q.Until.IsZero() || e.At.Before(q.Until)) && (q.Host == "" || slices.Contains(e.Hosts, q.Host))
}

// Events returns a page of what has happened in a namespace. Its refusal is CodeInvalid, for the cursor.
func (r *Registry) Events(namespace string, q EventQuery, c Consistency) (engine.FleetEvents, Freshness, error) {
	var batches []*store.EventBatch
	freshness, err := r.reader.read(c, func(s *view.EtcdState) error {
		batches = s.Events[namespace].Batches
		return nil
	})
	if err != nil {
		return engine.FleetEvents{}, freshness, err
	}
	page, err := pageOf(batches, q)
	return page, freshness, err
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
	at, found := slices.BinarySearchFunc(batches, revision, func(b *store.EventBatch, revision int64) int {
		return cmp.Compare(b.Revision, revision)
	})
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
