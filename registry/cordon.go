package registry

import (
	"context"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Cordon makes every engine on a host draining, now and later, until Uncordon.
// Repeating it changes only the reason. Its refusals are CodeInvalid, CodeForbidden
// and those of the limits.
func (r *Registry) Cordon(ctx context.Context, namespace, host string, req engine.CordonRequest, by Caller) (engine.Cordon, error) {
	var cordon engine.Cordon
	if err := req.Normalize(); err != nil {
		return cordon, err
	}
	err := r.setCordon(ctx, namespace, host, by, func(s *view.EtcdState, at store.Ref) (*store.Change, error) {
		switch old := s.Cordons[namespace][at.Name]; {
		case old == nil:
			if err := r.checkRoomForCordon(s, namespace); err != nil {
				return nil, err
			}
		case req.Reason == "" || req.Reason == old.Reason:
			cordon = *old
			return nil, nil
		default:
			if err := r.committer.charge(namespace, 0); err != nil {
				return nil, err
			}
		}
		cordon = engine.Cordon{Host: at.Name, Reason: req.Reason, By: by.Name, At: store.Now()}
		event := engine.FleetEvent{At: cordon.At, Kind: engine.KindCordoned, Hosts: []string{at.Name}, Reason: req.Reason, By: by.Name}
		return &store.Change{CordonAt: at, Cordon: &cordon, Events: []engine.FleetEvent{event}}, nil
	})
	return cordon, err
}

func (r *Registry) checkRoomForCordon(s *view.EtcdState, namespace string) error {
	switch n := len(s.Cordons[namespace]); {
	case n >= r.opts.MaxEngines:
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitEngines,
			"namespace %s has %d cordons, as many as it may have engines: lift one, or raise the limit", namespace, n)
	case n == 0 && len(s.Cordons) >= r.opts.MaxNamespaces:
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitNamespaces,
			"%d namespaces have cordons, which is the limit: lift some, or raise the limit", len(s.Cordons))
	}
	return nil
}

// Uncordon lifts a host's cordon. Having none is no error.
func (r *Registry) Uncordon(ctx context.Context, namespace, host string, by Caller) error {
	err := r.setCordon(ctx, namespace, host, by, func(s *view.EtcdState, at store.Ref) (*store.Change, error) {
		if s.Cordons[namespace][at.Name] == nil {
			return nil, nil
		}
		if err := r.committer.charge(namespace, 0); err != nil {
			return nil, err
		}
		return &store.Change{CordonAt: at, Events: uncordoned(at.Name, by)}, nil
	})
	if err != nil {
		return err
	}
	return r.liftRestored(ctx, namespace, engine.CanonicalHost(strings.TrimSpace(host)), by)
}

// liftRestored lifts a host's cordon from the boots that brought it back after etcd had lost it.
func (r *Registry) liftRestored(ctx context.Context, namespace, host string, by Caller) error {
	has := func(b *view.Boot) bool { return b != nil && b.Record.Cordon != nil && b.Record.Cordon.Host == host }
	for _, b := range r.view.Snapshot(namespace, nil).Boots {
		if !has(b) {
			continue
		}
		_, err := r.committer.write(ctx, b.Ref(), func(_ *view.EtcdState, e *view.Entry) (*store.Change, error) {
			if !has(e.Boot) {
				return nil, nil
			}
			rec := *e.Boot.Record
			rec.Cordon = nil
			return &store.Change{Record: &rec, Events: uncordoned(host, by)}, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func uncordoned(host string, by Caller) []engine.FleetEvent {
	return []engine.FleetEvent{{At: store.Now(), Kind: engine.KindUncordoned, Hosts: []string{host}, By: by.Name}}
}

// cordonDecision is a decision on the cordon of a namespace and a host.
type cordonDecision func(*view.EtcdState, store.Ref) (*store.Change, error)

func (r *Registry) setCordon(ctx context.Context, namespace, host string, by Caller, decide cordonDecision) error {
	if !by.Admin {
		return engine.Errorf(engine.CodeForbidden, "a cordon holds for other callers' engines too: use an admin token")
	}
	if err := engine.CheckName("the namespace", namespace); err != nil {
		return err
	}
	host, err := engine.ParseHost("the host", host)
	if err != nil {
		return err
	}
	_, err = r.committer.writeUrgently(ctx, namespace, store.AllCordons, func(s *view.EtcdState, _ *view.Entry) (*store.Change, error) {
		return decide(s, store.Ref{Namespace: namespace, Name: host})
	})
	return store.Refusal(err)
}

// Cordons returns a namespace's cordons by host, with those that boots have brought back.
func (r *Registry) Cordons(namespace string, c Consistency) ([]engine.Cordon, Freshness, error) {
	var cordons []engine.Cordon
	freshness, err := r.reader.read(c, func(s *view.EtcdState) error {
		for _, cordon := range s.Cordons[namespace] {
			cordons = append(cordons, *cordon)
		}
		for b := range s.Boots(namespace) {
			if b.Record.Cordon != nil {
				cordons = append(cordons, *b.Record.Cordon)
			}
		}
		return nil
	})
	slices.SortStableFunc(cordons, func(a, b engine.Cordon) int { return strings.Compare(a.Host, b.Host) })
	return slices.CompactFunc(cordons, func(a, b engine.Cordon) bool { return a.Host == b.Host }), freshness, err
}
