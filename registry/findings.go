package registry

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/diagnose"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	// findingsAge is how long the findings of an unchanged namespace are kept. Some turn on the time alone.
	findingsAge = 5 * time.Second
	// countTimeout is how long a count of findings waits for new ones, before it takes the last.
	countTimeout = 2 * time.Second
	// countRest keeps counts, which anyone may ask for, to a tenth of a core for each namespace.
	countRest = 10
)

// diagnoses keeps each namespace's findings, so that they are worked out once for all who ask.
type diagnoses struct {
	view  *view.View
	pools poolCache

	mu          sync.Mutex
	byNamespace map[string]*diagnosis
}

type diagnosis struct {
	// mutex is held while the findings are computed. It is a channel, so that waiting can time out.
	mutex chan struct{}
	last  atomic.Pointer[diagnosed]
}

type diagnosed struct {
	engine.Findings
	// They are of this namespace after so many changes, and of these feeds.
	namespace *view.Namespace
	changes   uint64
	feeds     []*store.FeedRecord
	began     time.Time
	took      time.Duration
}

// isDiagnosed reports whether a namespace has engines or feeds, and so may have findings.
func isDiagnosed(s *view.EtcdState, namespace string) bool {
	return s.Namespaces[namespace] != nil || len(s.Feeds[namespace].Records) > 0
}

func diagnosedNamespaces(s *view.EtcdState) []string {
	return view.Distinct(slices.AppendSeq(slices.Collect(maps.Keys(s.Namespaces)), maps.Keys(s.Feeds)))
}

func (d *diagnoses) of(namespace string) *diagnosis {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.byNamespace[namespace] == nil {
		// A new namespace is the time to forget those that have gone.
		d.view.Read(func(s *view.EtcdState) {
			maps.DeleteFunc(d.byNamespace, func(name string, _ *diagnosis) bool { return !isDiagnosed(s, name) })
		})
		d.byNamespace[namespace] = &diagnosis{mutex: make(chan struct{}, 1)}
	}
	return d.byNamespace[namespace]
}

// current returns findings that reflect all that the view had when it was called.
func (d *diagnoses) current(ctx context.Context, namespace string) (engine.Findings, error) {
	asked, own := time.Now(), d.of(namespace)
	select {
	case own.mutex <- struct{}{}:
		defer func() { <-own.mutex }()
	case <-ctx.Done():
		return engine.Findings{}, engine.Errorf(engine.CodeUnavailable,
			"the findings of namespace %s were not worked out in time: try again", namespace)
	}
	var (
		last, next = own.last.Load(), &diagnosed{began: time.Now()}
		boots      []*view.Boot
		events     []*store.EventBatch
	)
	d.view.Read(func(s *view.EtcdState) {
		next.namespace = s.Namespaces[namespace]
		if next.namespace != nil {
			next.changes = next.namespace.Changes
		}
		next.feeds = s.Feeds[namespace].InOrder()
		unchanged := last != nil && last.namespace == next.namespace && last.changes == next.changes && slices.Equal(last.feeds, next.feeds)
		if last != nil && last.began.After(asked) || unchanged && time.Since(last.began) < findingsAge {
			next = last
			return
		}
		boots, events = s.AllBoots(namespace), s.Events[namespace].Batches
	})
	if next != last {
		next.Findings = diagnose.Namespace(boots, d.pools.of(boots), next.feeds, events, store.Now())
		diagnose.Assign(&next.Findings, namespace)
		next.took = time.Since(next.began)
		own.last.Store(next)
	}
	return next.Findings, nil
}

// recent returns the findings of each namespace. Those that are costly to work out may be out of date, or absent.
func (d *diagnoses) recent(namespaces []string) [][]engine.Finding {
	ctx, cancel := context.WithTimeout(context.Background(), countTimeout)
	defer cancel()
	var working sync.WaitGroup
	for _, namespace := range namespaces {
		if last := d.of(namespace).last.Load(); last == nil || time.Since(last.began) > countRest*last.took {
			working.Go(func() { _, _ = d.current(ctx, namespace) }) // The last findings stand in.
		}
	}
	go func() {
		working.Wait()
		cancel()
	}()
	<-ctx.Done()
	findings := make([][]engine.Finding, len(namespaces))
	for i, namespace := range namespaces {
		if last := d.of(namespace).last.Load(); last != nil {
			findings[i] = last.Findings.Findings
		}
	}
	return findings
}

// Findings returns what is wrong in a namespace and on this replica. What it returns is shared, and must not be changed.
func (r *Registry) Findings(ctx context.Context, namespace string, c Consistency) (engine.Findings, Freshness, error) {
	freshness, err := r.reader.read(c, func(*view.EtcdState) error { return nil })
	if err != nil {
		return engine.Findings{}, freshness, err
	}
	found, err := r.diagnoses.current(ctx, namespace)
	if own := r.ownFindings(freshness.Stale); len(own) > 0 {
		found.Findings = append(own, found.Findings...)
		diagnose.Sort(found.Findings)
	}
	return found, freshness, err
}

// ownFindings are those about the registry itself, which hold in every namespace.
func (r *Registry) ownFindings(stale time.Duration) []engine.Finding {
	var (
		overloaded, replicas int
		roster               store.Roster
	)
	r.view.Read(func(s *view.EtcdState) {
		replicas, roster = max(len(s.Replicas), 1), s.Roster
		for _, said := range s.Replicas {
			if said.Sheds() {
				overloaded++
			}
		}
	})
	if shedding(r.capacity) != "" { // It may be too far behind to say so.
		overloaded = max(overloaded, 1)
	}
	findings := slices.Concat(diagnose.Replica(r.space.Usage(), stale), diagnose.Overload(overloaded, replicas),
		diagnose.LostReplicas(roster.Replicas, store.Now()))
	if lost := r.census.lost.Load(); lost != nil {
		findings = append(findings, *lost)
	}
	return findings
}

// CountFindings fills in the namespaces' Findings.
func (r *Registry) CountFindings(namespaces []engine.Namespace) {
	names := make([]string, len(namespaces))
	for i := range namespaces {
		names[i] = namespaces[i].Name
	}
	for i, findings := range r.diagnoses.recent(names) {
		namespaces[i].Findings = map[engine.Severity]int{}
		for _, f := range findings {
			namespaces[i].Findings[f.Severity]++
		}
	}
}

// FindingKind is what findings are counted by. Model is empty for one that is about no engine, or about one whose model is not known.
type FindingKind struct {
	Namespace, Model, Code string
	Severity               engine.Severity
}

// FindingsByModel counts the findings of some namespaces. One about engines of several models counts for each.
func (r *Registry) FindingsByModel(include func(namespace string) bool) map[FindingKind]int {
	var names []string
	r.view.Read(func(s *view.EtcdState) { names = diagnosedNamespaces(s) })
	counts := map[FindingKind]int{}
	for _, f := range slices.Concat(r.diagnoses.recent(slices.DeleteFunc(names, func(name string) bool { return !include(name) }))...) {
		var models []string
		if f.Model == "" && len(f.Engines) > 0 {
			for _, b := range r.view.Snapshot(f.Namespace, f.Engines).Boots {
				models = append(models, b.Summary.Model.Name)
			}
		}
		if len(models) == 0 {
			models = []string{f.Model}
		}
		for _, model := range view.Distinct(models) {
			counts[FindingKind{f.Namespace, model, f.Code, f.Severity}]++
		}
	}
	return counts
}

// findingsByKind counts the findings of all namespaces, and the replica's own once.
func (r *Registry) findingsByKind() map[diagnose.Kind]int {
	var (
		names []string
		stale time.Duration
	)
	r.view.Read(func(s *view.EtcdState) {
		names, stale = diagnosedNamespaces(s), freshnessOf(*s.Health, false).Stale
	})
	counts := map[diagnose.Kind]int{}
	for _, kind := range diagnose.Kinds() {
		counts[kind] = 0
	}
	for _, findings := range append(r.diagnoses.recent(names), r.ownFindings(stale)) {
		for _, f := range findings {
			counts[diagnose.Kind{Code: f.Code, Severity: f.Severity}]++
		}
	}
	return counts
}
