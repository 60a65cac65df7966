package registry

import (
	"context"

	"github.com/kvregistry/kvregistry/engine"
)

// Drain takes an engine out of routing, and leaves it resolvable. Its refusals
// are CodeNotFound, CodeSuperseded and CodeForbidden.
func (r *Registry) Drain(ctx context.Context, namespace, name string, req engine.DrainRequest, by Caller) (*Boot, error) {
	return r.setDrain(ctx, ref{namespace, name}, req, by, func(old *drain) (*drain, error) {
		// An engine that shuts down must not replace an operator's drain with a weaker one.
		if old != nil && (!by.Admin && !old.Own || old.Sticky && !req.Sticky || old.Sticky == req.Sticky && old.Reason == req.Reason && old.Own != by.Admin) {
			return old, nil
		}
		return &drain{Drain: engine.Drain{Reason: req.Reason, Sticky: req.Sticky, By: by.Name, At: timestamp()}, Own: !by.Admin}, nil
	})
}

// Undrain lifts a drain. Its refusals are those of Drain.
func (r *Registry) Undrain(ctx context.Context, namespace, name string, req engine.DrainRequest, by Caller) (*Boot, error) {
	return r.setDrain(ctx, ref{namespace, name}, req, by, func(old *drain) (*drain, error) {
		if old != nil && !old.Own && !by.Admin {
			return nil, engine.Errorf(engine.CodeForbidden, "an operator drained %s, so only an admin token can undrain it", name)
		}
		return nil, nil
	})
}

func (r *Registry) setDrain(ctx context.Context, at ref, req engine.DrainRequest, by Caller, next func(*drain) (*drain, error)) (*Boot, error) {
	if !by.Admin && (req.BootID == "" || req.Sticky) {
		return nil, engine.Errorf(engine.CodeForbidden, "a worker token drains only its own boot, by boot_id and not sticky: use an admin token")
	}
	b, err := r.write(ctx, at, func(_ *view, e *entry) (*change, error) {
		if err := pinned(at, e.boot, req.BootID); err != nil {
			return nil, err
		}
		if !by.Admin && !e.registeredBy(by.Name) {
			return nil, engine.Errorf(engine.CodeForbidden, "token %s holds no lease of %s: use the token that registered it, or an admin token", by.Name, at.name)
		}
		rec := *e.record
		var err error
		if rec.Drain, err = next(rec.Drain); err != nil || rec.Drain == e.record.Drain {
			return nil, err
		}
		return &change{record: &rec}, nil
	})
	if err == nil && b == nil {
		err = unknown(at)
	}
	return b, err
}

func (e *entry) registeredBy(token string) bool {
	for h := range e.current {
		if h.By == token {
			return true
		}
	}
	return false
}

// Evict ends a boot for good: the given one, or else the current one. Its
// refusals are CodeNotFound and CodeSuperseded.
func (r *Registry) Evict(ctx context.Context, namespace, name, bootID string) error {
	at := ref{namespace, name}
	_, err := r.write(ctx, at, func(_ *view, e *entry) (*change, error) {
		if err := pinned(at, e.boot, bootID); err != nil || e.record.Boot.Reason != "" {
			return nil, err
		}
		return &change{record: e.boot.ended(engine.ReasonEvicted)}, nil
	})
	return err
}
