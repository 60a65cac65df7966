package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/podref"
)

var errNoPod = errors.New("it names no pod: give its agent --pod and --pod-uid")

// Check also covers the fed workers that the registry no longer lists, since their pods and nodes can still go.
func (r *router) Check(_ context.Context, engines []*engine.Summary) map[string]error {
	r.registered = workersByPod(engines)
	refused, cordoned, inPod := map[string]error{}, r.cluster.cordoned(), map[podref.Ref][]*engine.Summary{}
	for ref, workers := range r.fed {
		for _, w := range workers {
			refused[w.Name()] = r.checkPod(ref, nil, cordoned)
		}
	}
	for _, e := range engines {
		// After a loss of data, another node of a serving engine may be the first to register again.
		if ref := podref.Of(e.Labels); ref != (podref.Ref{}) || !e.Provisional {
			inPod[ref] = append(inPod[ref], e)
		}
	}
	for ref, engines := range inPod {
		err := r.checkPod(ref, engines, cordoned)
		for _, e := range engines {
			refused[e.Name] = err
			if err == nil {
				refused[e.Name] = checkEngine(e, engines)
			}
		}
	}
	maps.DeleteFunc(refused, func(_ string, err error) bool { return err == nil })
	return refused
}

func (r *router) checkPod(ref podref.Ref, engines []*engine.Summary, cordoned map[string]bool) error {
	pod := r.pods[ref]
	switch {
	case ref == podref.Ref{}:
		return errNoPod
	case !slices.Contains(r.Namespaces, ref.Namespace):
		return fmt.Errorf("its pod %s is outside this feed's Kubernetes namespaces, %v", ref, r.Namespaces)
	case pod == nil:
		return fmt.Errorf("there is no pod %s with the UID %s", ref, ref.UID)
	case pod.DeletionTimestamp != nil:
		return fmt.Errorf("its pod %s is being deleted", ref)
	}
	nodes := []string{pod.node}
	for _, e := range engines {
		for _, node := range e.Nodes {
			nodes = append(nodes, node.Name)
		}
	}
	if i := slices.IndexFunc(nodes, func(name string) bool { return cordoned[name] }); i >= 0 {
		return fmt.Errorf("its node %s is cordoned in Kubernetes", nodes[i])
	}
	// Routers skip such a pod, so its pool must not count on it.
	switch {
	case pod.unready && pod.labels.serving:
		return fmt.Errorf("its pod %s is not ready", ref)
	case pod.unready:
		return fmt.Errorf("its pod %s is not ready: %w", ref, feed.ErrPending)
	}
	return nil
}

// checkEngine makes a pod's engines serve together or not at all, since they share its labels.
func checkEngine(e *engine.Summary, inPod []*engine.Summary) error {
	if e.Provisional { // The label is from an earlier boot, or from the pod's template.
		return errors.New("it is starting")
	}
	for _, other := range inPod {
		switch {
		case other == e || e.State != engine.Ready:
		case other.State == engine.Unready || other.State == engine.Draining:
			return fmt.Errorf("it shares its pod with %s, which is %s", other.Name, other.State)
		case other.Provisional:
		case other.Role != e.Role || other.Model.Name != e.Model.Name || other.Model.Revision != e.Model.Revision:
			return fmt.Errorf("it shares its pod with %s, which has another role, model or revision", other.Name)
		}
	}
	return nil
}
