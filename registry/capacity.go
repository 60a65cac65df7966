package registry

import (
	"context"

	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Capacity returns what the replica has for requests. The filter of package api hands it out.
func (r *Registry) Capacity() *admission.Capacity { return r.capacity }

// Size is how much a namespace holds.
type Size struct{ Engines, Cordons, ViewBytes, FeedBytes int }

// Size returns that of a namespace or, for "", of all together, without their feeds.
func (r *Registry) Size(namespace string) (size Size) {
	r.view.Read(func(s *view.EtcdState) {
		spaces, cordons := s.Namespaces, len(s.Cordons[namespace])
		if namespace != "" {
			spaces = map[string]*view.Namespace{namespace: spaces[namespace]}
		} else {
			for _, inNamespace := range s.Cordons {
				cordons += len(inNamespace)
			}
		}
		size.Cordons, size.FeedBytes = cordons, int(s.Feeds[namespace].Bytes)
		for _, n := range spaces {
			if n != nil {
				size.Engines, size.ViewBytes = size.Engines+n.Len(), size.ViewBytes+int(n.ViewBytes)
			}
		}
	})
	return size
}

// Refresh reports whether it could bring the view up to date. A Cached read is then as good as a Fresh one.
func (r *Registry) Refresh() bool { return !r.reader.refresh(Fresh) }

// CheckWritable returns CodeUnavailable if etcd was away when it was last asked, and still is.
func (r *Registry) CheckWritable(ctx context.Context) error {
	return store.Refusal(r.committer.checkReachable(ctx))
}
