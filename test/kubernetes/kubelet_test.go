//go:build kubernetes

package kubernetes

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/kvregistry/kvregistry/internal/retry"
)

const tick = 100 * time.Millisecond

// kubelet gives each pod a node of its own, and runs it until it is deleted.
type kubelet struct {
	*cluster
	pods, configMaps, secrets cache.Store
	images                    map[string]image
	// logs has a file for each container, which -artifacts keeps.
	logs    string
	running sync.WaitGroup

	mu sync.Mutex
	// started has every pod so far, in order.
	started []*pod
}

// pod is one that the kubelet has taken. Its Pod is as it was then, but for the node and the address.
type pod struct {
	*corev1.Pod
	kubelet *kubelet
	dir     string
	sandbox *sandbox
	// containers has the sidecars last.
	containers []*container
}

func startKubelet(c *cluster) *kubelet {
	k := &kubelet{
		cluster: c, images: images(c.t), logs: c.t.ArtifactDir(), pods: c.watch(c.core, "pods", &corev1.Pod{}),
		configMaps: c.watch(c.core, "configmaps", &corev1.ConfigMap{}), secrets: c.watch(c.core, "secrets", &corev1.Secret{}),
	}
	c.t.Cleanup(func() {
		k.running.Wait()
		for _, p := range k.started {
			for _, each := range p.containers {
				if c.t.Failed() {
					c.t.Logf("%s/%s, %s:\n%s", p.Namespace, p.Name, each.Name, each.process.LogTail(8))
				}
			}
		}
	})
	k.running.Go(func() {
		for taken := map[types.UID]bool{}; retry.Sleep(c.t.Context(), tick); {
			for _, item := range k.pods.List() {
				if created := item.(*corev1.Pod); !taken[created.UID] {
					taken[created.UID] = true
					k.take(created)
				}
			}
		}
	})
	return k
}

func (k *kubelet) take(created *corev1.Pod) {
	p := &pod{Pod: created.DeepCopy(), kubelet: k, dir: filepath.Join(k.dir, "pods", string(created.UID))}
	p.Spec.NodeName = "node-of-" + p.Name
	for _, spec := range slices.Concat(p.Spec.Containers, p.Spec.InitContainers) {
		p.containers = append(p.containers, newContainer(p, spec))
	}
	err := os.MkdirAll(p.dir, 0o755)
	if err == nil {
		p.sandbox, err = newSandbox(p.dir)
	}
	if err != nil {
		k.t.Error(err)
		return
	}
	p.Status.PodIP = p.sandbox.ip
	if p.Spec.Subdomain != "" {
		k.network.name(p.Spec.Hostname+"."+p.Spec.Subdomain+"."+p.Namespace, p.Status.PodIP)
	}
	k.mu.Lock()
	k.started = append(k.started, p)
	k.mu.Unlock()
	k.running.Go(func() {
		defer p.sandbox.Kill()
		if err := p.run(k.t.Context()); err != nil && k.t.Context().Err() == nil && !apierrors.IsNotFound(err) {
			k.t.Errorf("the pod %s: %v", p.Name, err)
		}
	})
}

func (k *kubelet) all() []*pod {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.started)
}

// now returns the pod as the API server has it, or nil if it has gone.
func (p *pod) now() *corev1.Pod {
	if item, ok, _ := p.kubelet.pods.GetByKey(p.Namespace + "/" + p.Name); ok && item.(*corev1.Pod).UID == p.UID {
		return item.(*corev1.Pod)
	}
	return nil
}

func (p *pod) isDeleted() bool {
	now := p.now()
	return now == nil || now.DeletionTimestamp != nil
}

func (p *pod) isReady() bool {
	return !slices.ContainsFunc(p.containers, func(c *container) bool { return !c.ready.Load() })
}

func (p *pod) run(ctx context.Context) error {
	if err := p.bind(ctx); err != nil {
		return err
	}
	for p.writeVolumes(ctx) != nil && !p.isDeleted() && ctx.Err() == nil {
		time.Sleep(tick)
	}
	var main, sidecars sync.WaitGroup
	mainEnded := make(chan struct{})
	for i, c := range p.containers {
		if i < len(p.Spec.Containers) {
			main.Go(func() { c.run(ctx, p.isDeleted) })
		} else {
			sidecars.Go(func() { c.run(ctx, func() bool { return isClosed(mainEnded) }) })
		}
	}
	go func() {
		main.Wait()
		close(mainEnded)
	}()
	for reported := (*bool)(nil); !isClosed(mainEnded); time.Sleep(tick) {
		// An outage of the API server stops no pod.
		if ready := p.isReady(); (reported == nil || *reported != ready) && p.report(ctx, ready) == nil {
			reported = &ready
		}
		_ = p.writeVolumes(ctx)
	}
	sidecars.Wait()
	options := &metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: &metav1.Preconditions{UID: &p.UID}}
	if err := p.kubelet.core.Delete().Namespace(p.Namespace).Resource("pods").Name(p.Name).Body(options).Do(ctx).Error(); !apierrors.IsConflict(err) {
		return err
	}
	return nil
}

func isClosed(c chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (p *pod) bind(ctx context.Context) error {
	core, node := p.kubelet.core, p.Spec.NodeName
	err := core.Post().Resource("nodes").Body(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}).Do(ctx).Error()
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return err
	}
	binding := &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: p.Name, UID: p.UID}, Target: corev1.ObjectReference{Kind: "Node", Name: node}}
	return core.Post().Namespace(p.Namespace).Resource("pods").Name(p.Name).SubResource("binding").Body(binding).Do(ctx).Error()
}

func (p *pod) report(ctx context.Context, ready bool) error {
	status := corev1.PodStatus{Phase: corev1.PodRunning, PodIP: p.Status.PodIP, PodIPs: []corev1.PodIP{{IP: p.Status.PodIP}}}
	for _, kind := range []corev1.PodConditionType{corev1.ContainersReady, corev1.PodReady} {
		value := map[bool]corev1.ConditionStatus{true: corev1.ConditionTrue, false: corev1.ConditionFalse}[ready]
		status.Conditions = append(status.Conditions, corev1.PodCondition{Type: kind, Status: value, LastTransitionTime: metav1.Now()})
	}
	patch, _ := json.Marshal(map[string]any{"metadata": map[string]any{"uid": p.UID}, "status": status})
	return p.kubelet.core.Patch(types.MergePatchType).Namespace(p.Namespace).Resource("pods").Name(p.Name).SubResource("status").
		Body(patch).Do(ctx).Error()
}
