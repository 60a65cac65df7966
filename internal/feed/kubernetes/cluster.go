package kubernetes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"

	"github.com/kvregistry/kvregistry/internal/podref"
)

const (
	labelServing = "kvregistry_serving"
	labelPool    = "kvregistry_pool"

	// apiTimeout bounds each wait for the API server, during which the feed does nothing else.
	apiTimeout   = 10 * time.Second
	syncInterval = 20 * time.Millisecond
)

var (
	podResource  = schema.GroupVersionResource{Version: "v1", Resource: "pods"}
	nodeResource = schema.GroupVersionResource{Version: "v1", Resource: "nodes"}
)

// labels are the two that the feed sets on a pod. The zero value is a pod without them.
type labels struct {
	serving bool
	pool    string
}

// cluster reads and labels pods. Only setLabels may be called concurrently.
type cluster struct {
	client dynamic.Interface
	// podLists has one list for each namespace. cordonedNodes is nil unless the feed follows cordons.
	podLists      []*watched
	cordonedNodes *watched
	start         sync.Once
	running       sync.WaitGroup

	mu sync.Mutex
	// patched has the replies that the watch has not caught up with.
	patched map[podref.Ref]*object
	// unconfirmed has what the last patch asked for, if it failed and may still have been made.
	unconfirmed map[podref.Ref]labels
}

func newCluster(client dynamic.Interface, namespaces []string, followCordons bool) *cluster {
	c := &cluster{client: client, patched: map[podref.Ref]*object{}, unconfirmed: map[podref.Ref]labels{}}
	for _, namespace := range namespaces {
		c.podLists = append(c.podLists, newWatched("the pods of "+namespace, client.Resource(podResource).Namespace(namespace), ""))
	}
	if followCordons {
		c.cordonedNodes = newWatched("the nodes, for --follow-cordons", client.Resource(nodeResource), "spec.unschedulable=true")
	}
	return c
}

func (c *cluster) lists() []*watched {
	if c.cordonedNodes == nil {
		return c.podLists
	}
	return append(slices.Clone(c.podLists), c.cordonedNodes)
}

// sync starts the watches, which end with the first call's ctx. It fails until the pods of every namespace have been read.
func (c *cluster) sync(ctx context.Context) error {
	c.start.Do(func() {
		for _, list := range c.lists() {
			c.running.Go(func() { list.RunWithContext(ctx) })
		}
	})
	_ = wait.PollUntilContextTimeout(ctx, syncInterval, apiTimeout, true, func(context.Context) (bool, error) {
		return !slices.ContainsFunc(c.lists(), func(list *watched) bool { return !list.HasSynced() && list.err() == nil }), nil
	})
	for _, list := range c.podLists {
		if list.HasSynced() {
			continue
		}
		if err := list.err(); err != nil {
			return err
		}
		return fmt.Errorf("reading %s: the API server has not answered", list.what)
	}
	return nil
}

func (c *cluster) problems() (all []error) {
	for _, list := range c.lists() {
		all = append(all, list.err())
	}
	return all
}

// pods never shows a pod as it was before one of our own patches.
func (c *cluster) pods() map[podref.Ref]*object {
	pods := map[podref.Ref]*object{}
	for _, list := range c.podLists {
		for _, pod := range list.objects() {
			pods[podref.Ref{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}] = pod
		}
	}
	for ref, reply := range c.patched {
		if pods[ref] != nil && isOlder(pods[ref], reply) {
			pods[ref] = reply
		} else {
			delete(c.patched, ref)
		}
	}
	for ref := range c.unconfirmed {
		if pods[ref] == nil {
			delete(c.unconfirmed, ref)
		}
	}
	return pods
}

func isOlder(a, b *object) bool {
	order, err := resourceversion.CompareResourceVersion(a.ResourceVersion, b.ResourceVersion)
	return err == nil && order < 0
}

func (c *cluster) cordoned() map[string]bool {
	names := map[string]bool{}
	if c.cordonedNodes != nil {
		for _, node := range c.cordonedNodes.objects() {
			names[node.Name] = true
		}
	}
	return names
}

// possibleLabels returns the pod's labels, and those of an unconfirmed patch.
func (c *cluster) possibleLabels(ref podref.Ref, pod *object) []labels {
	if asked, ok := c.unconfirmed[ref]; ok && asked != pod.labels {
		return []labels{pod.labels, asked}
	}
	return []labels{pod.labels}
}

// setLabels names the UID, so the API server refuses the patch for a later pod of that name.
func (c *cluster) setLabels(ctx context.Context, ref podref.Ref, to labels) error {
	values := map[string]any{labelServing: nil, labelPool: nil}
	if to.serving {
		values[labelServing] = "true"
	}
	if to.pool != "" {
		values[labelPool] = to.pool
	}
	patch, _ := json.Marshal(map[string]any{"metadata": map[string]any{"uid": ref.UID, "labels": values}}) // It is all text.
	pods := c.client.Resource(podResource).Namespace(ref.Namespace)
	reply, err := pods.Patch(ctx, ref.Name, types.MergePatchType, patch, metav1.PatchOptions{})

	c.mu.Lock()
	defer c.mu.Unlock()
	refusal, answered := errors.AsType[*apierrors.StatusError](err)
	switch {
	case err == nil:
		c.patched[ref] = objectOf(reply)
		delete(c.unconfirmed, ref)
		return nil
	case apierrors.IsNotFound(err):
		return nil
	case !answered || refusal.Status().Code >= http.StatusInternalServerError:
		// A removal must not hide an addition that is still in doubt.
		if to.serving || !c.unconfirmed[ref].serving {
			c.unconfirmed[ref] = to
		}
	}
	return fmt.Errorf("labelling the pod %s: %w", ref, withoutURL(err))
}

// withoutURL drops a call's query, which differs each time, so that one outage is logged once.
func withoutURL(err error) error {
	if call, ok := errors.AsType[*url.Error](err); ok {
		return call.Err
	}
	return err
}
