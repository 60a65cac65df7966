package registry

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

func bootIn(namespace, name string, state engine.State) *view.Boot {
	return &view.Boot{Summary: engine.Summary{Namespace: namespace, Name: name, State: state, Spec: engine.Spec{Role: engine.Prefill}}}
}

// watching returns a watcher of "ns" that has taken its first snapshot, which is at change 5.
func watching(t *testing.T, f Filter, cutOff func()) (*watchers, *Watcher) {
	ws := newWatchers(func(string, []string) view.Snapshot { return view.Snapshot{Seq: 5, Settled: true} }, 1, 10000)
	w := newWatcher(ws, "ns", WatchOptions{Filter: f, CutOff: cutOff})
	testkit.Check(t, ws.add(w))
	<-w.Ready()
	wantEvents(t, w, "snapshot true")
	return ws, w
}

func wantEvents(t *testing.T, w *Watcher, want string) {
	t.Helper()
	var got []string
	for _, e := range w.Take() {
		if e.boot != nil {
			got = append(got, e.Kind+" "+e.boot.Summary.Name)
		} else {
			got = append(got, fmt.Sprint(e.Kind, " ", e.Settled))
		}
	}
	if strings.Join(got, ", ") != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAWatcherGetsWhatItsSnapshotLacksAndItsFilterSelects(t *testing.T) {
	ws, w := watching(t, Filter{Role: engine.Prefill}, nil)
	decoder := bootIn("ns", "d", engine.Ready)
	decoder.Summary.Role = engine.Decode
	ws.dispatch(&view.Change{Seq: 5, Events: []view.Event{{Boot: bootIn("ns", "in-the-snapshot", engine.Ready)}}})
	ws.dispatch(&view.Change{Seq: 6, Events: []view.Event{
		{Boot: bootIn("other", "p", engine.Ready)}, {Boot: decoder}, {Settled: false}, {Boot: bootIn("ns", "p", engine.Down)},
	}})
	w.Bookmark()
	wantEvents(t, w, "bookmark false, down p, bookmark false")
}

func TestANewListingReplacesTheQueue(t *testing.T) {
	ws, w := watching(t, Filter{}, nil)
	ws.dispatch(&view.Change{Seq: 5, Relisted: true})
	wantEvents(t, w, "")
	ws.dispatch(&view.Change{Seq: 6, Events: []view.Event{{Boot: bootIn("ns", "p", engine.Ready)}}})
	ws.snapshot = func(string, []string) view.Snapshot { return view.Snapshot{Seq: 8} }
	ws.dispatch(&view.Change{Seq: 7, Relisted: true})
	ws.dispatch(&view.Change{Seq: 8, Events: []view.Event{{Settled: true}}})
	w.Bookmark()
	wantEvents(t, w, "snapshot false, bookmark false")
}

func TestASlowWatcherIsCutOffOnceAndItsPlaceIsFreedByClose(t *testing.T) {
	var cutOffs int
	ws, w := watching(t, Filter{}, func() { cutOffs++ })
	for range 200 {
		ws.dispatch(&view.Change{Seq: 6, Events: []view.Event{{Boot: bootIn("ns", "p", engine.Ready)}}})
	}
	wantEvents(t, w, "")
	if err := ws.add(newWatcher(ws, "ns", WatchOptions{})); cutOffs != 1 || engine.CodeOf(err) != engine.CodeRateLimited {
		t.Errorf("%d cut-offs, and a second watcher got %v", cutOffs, err)
	}
	w.Close()
	testkit.Check(t, ws.add(newWatcher(ws, "ns", WatchOptions{})))
}

func TestTheStepsOfAWideEngineAreJoined(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ws, w := watching(t, Filter{}, nil)
		go ws.run(t.Context())
		began := time.Now()
		for missing := 100; missing > 50; missing-- {
			b := bootIn("ns", "p", engine.Incomplete)
			b.Summary.Missing = make([]engine.Rank, missing)
			ws.enqueue(t.Context(), &view.Change{Seq: 6, Events: []view.Event{{Boot: b}}})
		}
		<-w.Ready()
		if events := w.Take(); len(events) != 1 || len(events[0].boot.Summary.Missing) != 51 || time.Since(began) != stepDelay {
			t.Errorf("%d events after %v", len(events), time.Since(began))
		}
	})
}

func TestAnEngineThatIsAddedAheadOfTheFanOutNeverGoesBack(t *testing.T) {
	ws := newWatchers(func(string, []string) view.Snapshot { return view.Snapshot{Seq: 5, Settled: true} }, 1, 1<<20)
	w := newWatcher(ws, "ns", WatchOptions{Subscription: &engine.Subscription{ID: "id"}})
	w.ticket = admission.NewCapacity(1<<20, 1).Ticket("ns")
	testkit.Check(t, ws.add(w))
	wantEvents(t, w, "snapshot true")
	ws.snapshot = func(string, []string) view.Snapshot {
		return view.Snapshot{Seq: 7, Boots: []*view.Boot{bootIn("ns", "p", engine.Down)}}
	}
	_, own := ws.subscribe("ns", "id", []string{"p"})
	if _, foreign := ws.subscribe("other", "id", []string{"p"}); !own || foreign {
		t.Error("the watcher was not found in its namespace alone")
	}
	for seq := range uint64(3) {
		ws.dispatch(&view.Change{
			Seq: 6 + seq, Events: []view.Event{{Boot: bootIn("ns", "p", engine.Ready)}, {Boot: bootIn("ns", "q", engine.Ready)}},
		})
	}
	wantEvents(t, w, "bookmark false, down p, engine p")
	w.Close()
	if len(ws.byNamespace) != 0 {
		t.Error("the index outlives its watcher")
	}
}
