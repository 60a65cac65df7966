package registry

import (
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

func logOf(batches int, firstRevision int64, start time.Time) (log view.EventLog) {
	for i := range batches {
		batch := &store.EventBatch{
			Revision: firstRevision + int64(i), Events: []engine.FleetEvent{{At: start.Add(time.Duration(i) * time.Second)}},
		}
		log.Batches, log.Bytes = append(log.Batches, batch), log.Bytes+view.BatchBytes(batch)
	}
	return log
}

func TestOnlyTheLargestLogIsCutForMemory(t *testing.T) {
	now := time.Now()
	logs := map[string]view.EventLog{"quiet": logOf(10, 1, now), "noisy": logOf(100, 1, now)}
	opts := Options{MaxViewBytes: 8 * logOf(50, 1, now).Bytes}.WithDefaults()
	dropped := map[string]int{}
	for _, cut := range surplusEvents(logs, &opts, now) {
		dropped[cut.Namespace] = len(cut.IDs)
	}
	if dropped["quiet"] != 0 || dropped["noisy"] != 61 {
		t.Errorf("dropped %v", dropped)
	}
}

func TestEventsAndTheirGapsGoAfterAWeek(t *testing.T) {
	const week = 7 * 24 * time.Hour
	start, opts := time.Now(), Options{}.WithDefaults()
	log := logOf(10, 1, start)
	log.Gaps = []engine.EventGap{{Until: start}}
	logs := map[string]view.EventLog{"team": log}
	if cuts := surplusEvents(logs, &opts, start.Add(week)); len(cuts) > 0 {
		t.Errorf("within a week it cut %v", cuts)
	}
	if cuts := surplusEvents(logs, &opts, start.Add(week+3*time.Second)); len(cuts[0].IDs) != 3 || len(cuts[0].Gaps) > 0 {
		t.Errorf("after a week it cut %v", cuts)
	}
}

func TestACursorOutlivesAWipe(t *testing.T) {
	now := time.Now()
	before, _ := pageOf(logOf(5, 1, now).Batches, EventQuery{})
	// The new history has the cursor's revision too, for another event.
	if after, err := pageOf(logOf(8, 1, now.Add(time.Minute)).Batches, EventQuery{Cursor: before.Cursor}); err != nil ||
		len(after.Events) != 8 {
		t.Errorf("got %d events and %v, want all 8", len(after.Events), err)
	}
}
