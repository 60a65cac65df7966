package kubernetes

import (
	"context"
	"fmt"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/cache"
)

// object is all that the feed keeps of a pod or a node.
type object struct {
	metav1.ObjectMeta
	labels labels
	node   string
	// unready says that the kubelet has reported a container that is not ready.
	unready bool
}

func objectOf(u *unstructured.Unstructured) *object {
	all := u.GetLabels()
	o := &object{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: u.GetNamespace(), Name: u.GetName(), UID: u.GetUID(),
			ResourceVersion: u.GetResourceVersion(), DeletionTimestamp: u.GetDeletionTimestamp(),
		},
		labels: labels{serving: all[labelServing] == "true", pool: all[labelPool]},
	}
	o.node, _, _ = unstructured.NestedString(u.Object, "spec", "nodeName")
	conditions, _, _ := unstructured.NestedSlice(u.Object, "status", "conditions")
	for _, c := range conditions {
		// Not Ready, which a readiness gate may hold back until the pod has our label.
		if c, _ := c.(map[string]any); c["type"] == "ContainersReady" {
			o.unready = c["status"] == string(metav1.ConditionFalse)
		}
	}
	return o
}

// watched is a copy of one list of the API server. It keeps the last state through an outage.
type watched struct {
	cache.SharedInformer
	what    string
	failure atomic.Pointer[error]
}

func newWatched(what string, resource dynamic.ResourceInterface, fieldSelector string) *watched {
	w := &watched{what: what}
	w.SharedInformer = cache.NewSharedInformer(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			o.FieldSelector = fieldSelector
			list, err := resource.List(ctx, o)
			w.note(err)
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
			o.FieldSelector = fieldSelector
			events, err := resource.Watch(ctx, o)
			if !apierrors.IsInvalid(err) { // An older server refuses to stream the list, and the informer then asks for it whole.
				w.note(err)
			}
			return events, err
		},
	}, &unstructured.Unstructured{}, 0)
	_ = w.SetTransform(func(item any) (any, error) { // It fails only once the informer runs.
		if u, ok := item.(*unstructured.Unstructured); ok {
			return objectOf(u), nil
		}
		return item, nil
	})
	return w
}

// notify leaves out the many updates that change nothing that the feed keeps.
func (w *watched) notify(wake func()) {
	_, _ = w.AddEventHandler(cache.ResourceEventHandlerFuncs{ // It fails only once the informer has stopped.
		AddFunc:    func(any) { wake() },
		DeleteFunc: func(any) { wake() },
		UpdateFunc: func(before, after any) {
			a, b := before.(*object), after.(*object)
			if a.UID != b.UID || a.labels != b.labels || a.unready != b.unready || !a.DeletionTimestamp.Equal(b.DeletionTimestamp) {
				wake()
			}
		},
	})
}

func (w *watched) note(err error) {
	if err != nil {
		err = fmt.Errorf("reading %s: %w", w.what, withoutURL(err))
	}
	w.failure.Store(&err)
}

// err is why the last call failed.
func (w *watched) err() error {
	if failure := w.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

func (w *watched) objects() (all []*object) {
	for _, item := range w.GetStore().List() {
		all = append(all, item.(*object))
	}
	return all
}
