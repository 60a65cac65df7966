// Package kubernetes feeds the routers that find pods by label. It sets two labels on the pod that each agent has named.
package kubernetes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/podref"
	"github.com/kvregistry/kvregistry/plan"
)

const (
	maxPatches = 16
	// RelabelAfter outlasts SMG's drain of a pod that has lost its label. SMG misses a return during that drain for up to a minute.
	RelabelAfter = 7 * time.Second
)

// Options configure the labels.
type Options struct {
	feed.Config
	Cluster *rest.Config
	// Namespaces are those of Kubernetes.
	Namespaces    []string
	FollowCordons bool
	// RelabelAfter is the least time for which a label stays off.
	RelabelAfter time.Duration
	// Registry tells a new feed which engines are behind the labels that it finds.
	Registry     *client.Client
	OnFailedCall func(method string)
	Log          *slog.Logger
}

type router struct {
	Options
	cluster *cluster
	// pods is from the last List, and registered from the last Check.
	pods       map[podref.Ref]*object
	registered map[podref.Ref][]feed.Worker
	// fed has the workers that each pod's label stands for, which the pod itself does not show. It is nil until recall has worked.
	fed map[podref.Ref][]feed.Worker
	// unlabelledAt is for the pods in fed that have lost their labels.
	unlabelledAt map[podref.Ref]time.Time
}

// FindCluster returns the API server and the namespace that kubectl would use: those of KUBECONFIG,
// ~/.kube/config or the pod. It also silences client-go's log, since the feed reports each failure itself.
func FindCluster() (config *rest.Config, namespace string, err error) {
	klog.SetSlogLogger(slog.New(slog.DiscardHandler))
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(clientcmd.NewDefaultClientConfigLoadingRules(), nil)
	config, err = loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, "", errors.New("no Kubernetes cluster is configured: set KUBECONFIG, or run in a pod that has its account's token")
	}
	if err == nil {
		namespace, _, err = loader.Namespace()
	}
	if err != nil {
		return nil, "", fmt.Errorf("the Kubernetes configuration: %w", err)
	}
	return config, namespace, nil
}

// New returns a Router that labels pods.
func New(o Options) (feed.Router, error) {
	o.Namespaces = slices.Compact(slices.Sorted(slices.Values(o.Namespaces)))
	for _, namespace := range o.Namespaces {
		if len(validation.IsDNS1123Label(namespace)) > 0 {
			return nil, fmt.Errorf("the Kubernetes namespace is %q: want a name, or several with commas", namespace)
		}
	}
	config := rest.CopyConfig(o.Cluster)
	// client-go's default of 5 calls a second would stretch a switch of pools into an outage.
	config.QPS, config.UserAgent = -1, "kvregistry-feed"
	api, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("the Kubernetes configuration: %w", err)
	}
	o.Log.Info("labelling pods", "api_server", config.Host, "namespaces", strings.Join(o.Namespaces, ","))
	return &router{Options: o, cluster: newCluster(api, o.Namespaces, o.FollowCordons), unlabelledAt: map[podref.Ref]time.Time{}}, nil
}

// Notify shortens the gap in a rollout, as routers drop a pod at its deletion, before its agent has a signal.
func (r *router) Notify(wake func()) {
	for _, list := range r.cluster.lists() {
		list.notify(wake)
	}
}

func (r *router) Close() { r.cluster.running.Wait() }

// List leaves out the pods that no engine has named, whatever their labels. It takes
// each router's own selector to keep models apart, and pools if the feed labels them all.
func (r *router) List(ctx context.Context) (feed.Listing, error) {
	listing := feed.Listing{Traits: feed.Traits{PairsBoth: true, ObeysLabels: r.Pairing == feed.Label, PairsLoneDecoders: true}}
	if err := r.cluster.sync(ctx); err != nil {
		return listing, err
	}
	r.pods = r.cluster.pods()
	if r.fed == nil {
		if err := r.recall(ctx); err != nil {
			return listing, err
		}
	}
	for _, ref := range sortedRefs(r.pods) {
		listing.Workers = append(listing.Workers, r.listed(ref)...)
	}
	return listing, nil
}

func (r *router) listed(ref podref.Ref) (workers []feed.Listed) {
	for _, has := range r.cluster.possibleLabels(ref, r.pods[ref]) {
		if has.serving && r.fed[ref] == nil && r.registered[ref] != nil { // The pod's template or an operator has set the label.
			r.fed[ref] = r.registered[ref]
		}
		for _, w := range r.fed[ref] {
			w.Pool = has.pool
			if has.serving {
				workers = append(workers, feed.Listed{Worker: w, Owner: r.Owner, Healthy: true})
			} else if r.isRetired(ref) && !r.pods[ref].labels.serving {
				workers = append(workers, feed.Listed{Worker: w, Owner: r.Owner, Phase: feed.Retired})
			}
		}
	}
	return workers
}

func (r *router) isRetired(ref podref.Ref) bool {
	return time.Since(r.unlabelledAt[ref]) < r.RelabelAfter
}

func sortedRefs(pods map[podref.Ref]*object) []podref.Ref {
	return slices.SortedFunc(maps.Keys(pods), func(a, b podref.Ref) int { return cmp.Compare(a.UID, b.UID) })
}

// Apply labels each pod that has a wanted worker, after it has taken the labels off the feed's other pods.
func (r *router) Apply(ctx context.Context, changes feed.Changes) []error {
	workers := slices.Concat(changes.Keep, changes.Relabel, feed.AlternateRoles(changes.Add))
	pools := r.servingPools(changes)
	var on, off []change
	wanted := map[podref.Ref][]feed.Worker{}
	for _, w := range workers {
		ref := podref.Of(w.Labels)
		if wanted[ref] == nil {
			on = append(on, change{ref, labels{serving: true, pool: cmp.Or(w.Pool, pools[w.Model])}})
		}
		wanted[ref] = append(wanted[ref], w)
	}
	for ref := range r.fed {
		switch c := (change{ref: ref}); {
		case wanted[ref] != nil:
			delete(r.unlabelledAt, ref)
		case !r.isDone(c):
			off, r.unlabelledAt[ref] = append(off, c), time.Now()
		case !r.isRetired(ref):
			delete(r.fed, ref)
			delete(r.unlabelledAt, ref)
		}
	}
	maps.Copy(r.fed, wanted)
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	return slices.Concat(r.cluster.problems(), r.patch(ctx, off), r.patch(ctx, on))
}

type change struct {
	ref podref.Ref
	to  labels
}

func (r *router) isDone(c change) bool {
	pod := r.pods[c.ref]
	return pod == nil || slices.Equal(r.cluster.possibleLabels(c.ref, pod), []labels{c.to})
}

func (r *router) patch(ctx context.Context, changes []change) []error {
	changes = slices.DeleteFunc(changes, r.isDone)
	problems := make([]error, len(changes))
	var patches errgroup.Group
	patches.SetLimit(maxPatches)
	for i, c := range changes {
		patches.Go(func() error {
			problems[i] = r.cluster.setLabels(ctx, c.ref, c.to)
			if problems[i] != nil {
				r.OnFailedCall(http.MethodPatch)
			}
			return nil
		})
	}
	_ = patches.Wait()
	return problems
}

// servingPools names, by model, the one pool that serves under hold, where Decide gives the workers none. A label
// outlasts a change of its pool's id: pods are patched one by one, and llm-d may need both sides under one label.
func (r *router) servingPools(changes feed.Changes) map[string]string {
	ids := map[string]string{}
	if r.Pairing == feed.Label || r.Pairing == feed.Warn {
		return ids
	}
	for _, w := range changes.Keep {
		if pod := r.pods[podref.Of(w.Labels)]; pod != nil {
			ids[w.Model] = cmp.Or(ids[w.Model], pod.labels.pool)
		}
	}
	var unnamed []*engine.Summary
	for _, w := range slices.Concat(changes.Keep, changes.Add) {
		if ids[w.Model] == "" {
			unnamed = append(unnamed, &engine.Summary{Name: w.Name(), State: engine.Ready, Spec: *w.Spec})
		}
	}
	for _, pool := range plan.NewPools(unnamed).Pools {
		ids[pool.Model] = cmp.Or(ids[pool.Model], pool.ID)
	}
	return ids
}
