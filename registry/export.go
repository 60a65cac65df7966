package registry

import (
	"cmp"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Export returns the cordons and engines of the namespaces that include accepts,
// as of one moment and in order. Exported describes each engine.
func (r *Registry) Export(
	include func(namespace string) bool, c Consistency,
) (cordons []engine.ExportedCordon, engines []Engine, _ Freshness, _ error) {
	freshness, err := r.reader.read(c, func(s *view.EtcdState) error {
		for _, namespace := range slices.Sorted(maps.Keys(s.Namespaces)) {
			if include(namespace) {
				for b := range s.Boots(namespace) {
					engines = append(engines, Engine{b})
				}
			}
		}
		for namespace, inNamespace := range s.Cordons {
			for cordon := range maps.Values(inNamespace) {
				if include(namespace) {
					cordons = append(cordons, engine.ExportedCordon{Namespace: namespace, Cordon: *cordon})
				}
			}
		}
		return nil
	})
	slices.SortFunc(cordons, func(a, b engine.ExportedCordon) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Cordon.Host, b.Cordon.Host))
	})
	return cordons, engines, freshness, err
}

// Epoch names the stored data. It is new after a wipe.
func (r *Registry) Epoch() string {
	at, _ := r.view.Status()
	return store.EpochOf(at.Head)
}

// Exported returns what an export holds of e.
func (r *Registry) Exported(e Engine) engine.ExportedEngine {
	s, rec := &e.boot.Summary, e.boot.Record
	return engine.ExportedEngine{
		Namespace: s.Namespace, Name: s.Name, Spec: rec.Spec, Provisional: rec.Provisional,
		Drain: s.Drain, OwnDrain: rec.Drain != nil && rec.Drain.Own, Boots: r.History(e).Boots, Retired: rec.Retired,
	}
}
