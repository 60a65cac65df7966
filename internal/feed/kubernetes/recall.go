package kubernetes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/podref"
)

var errUnsettled = errors.New("the labels stay until the registry has settled, as it does not know every pod that has them")

// recall finds the engines of the pods that an earlier feed has labelled. Without them, a new feed could add a pool beside the serving one.
func (r *router) recall(ctx context.Context) error {
	labelled := slices.DeleteFunc(sortedRefs(r.pods), func(ref podref.Ref) bool { return !r.pods[ref].labels.serving })
	fed := map[podref.Ref][]feed.Worker{}
	if len(labelled) == 0 {
		r.fed = fed
		return nil
	}
	list, freshness, err := r.Registry.Cached().List(ctx, client.ListQuery{Filter: r.Filter, State: "all"})
	if err != nil {
		return fmt.Errorf("the labels stay until the registry says which engines are in those pods: %s", engine.CodeOf(err))
	}
	var engines []*engine.Summary
	for i := range list.Engines {
		engines = append(engines, &list.Engines[i])
	}
	workers, unknown := workersByPod(engines), []string{}
	for _, ref := range labelled {
		if workers[ref] == nil {
			unknown = append(unknown, ref.String())
		} else {
			fed[ref] = workers[ref]
		}
	}
	if len(unknown) > 0 && (freshness.Stale || !freshness.Settled) {
		return errUnsettled
	}
	if len(unknown) > 0 {
		r.Log.Warn("these pods keep "+labelServing+", as no engine that this feed selects has named them", "pods", unknown)
	}
	r.fed = fed
	return nil
}

// workersByPod gives each pod its live workers or, if it has none, the last one that it had.
func workersByPod(engines []*engine.Summary) map[podref.Ref][]feed.Worker {
	servers, lastDown := map[string][]*engine.Summary{}, map[podref.Ref]*engine.Summary{}
	for _, e := range engines {
		key, ref := engine.CanonicalEndpoint(e.Endpoint), podref.Of(e.Labels)
		if e.Endpoint == "" || e.Provisional || e.EndpointTaken() {
			key = e.BootID
		}
		if e.State != engine.Down {
			servers[key] = append(servers[key], e)
		} else if last := lastDown[ref]; last == nil || e.Generation > last.Generation {
			lastDown[ref] = e
		}
	}
	workers := map[podref.Ref][]feed.Worker{}
	add := func(engines ...*engine.Summary) {
		w := feed.NewWorker(engines...)
		ref := podref.Of(w.Labels)
		w.URL = cmp.Or(w.URL, "pod:"+ref.String())
		workers[ref] = append(workers[ref], w)
	}
	for _, key := range slices.Sorted(maps.Keys(servers)) {
		slices.SortFunc(servers[key], func(a, b *engine.Summary) int { return a.Parallel.DPOffset - b.Parallel.DPOffset })
		add(servers[key]...)
	}
	for ref, e := range lastDown {
		if workers[ref] == nil {
			add(e)
		}
	}
	return workers
}
