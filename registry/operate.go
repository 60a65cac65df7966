package registry

import (
	"cmp"
	"context"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Drain takes an engine out of routing, and leaves it resolvable. Its refusals
// are CodeNotFound, CodeSuperseded and CodeForbidden, and with Replaces CodeVersionChanged and CodeDown.
func (r *Registry) Drain(ctx context.Context, namespace, name string, req engine.DrainRequest, by Caller) (Engine, error) {
	return r.setDrain(ctx, store.Ref{Namespace: namespace, Name: name}, req, by, func(old *store.Drain) (*store.Drain, error) {
		// An engine that shuts down must not replace an operator's drain with a weaker one.
		if old != nil {
			weaker := !by.Admin && !old.Own || old.Sticky && !req.Sticky
			repeated := old.Sticky == req.Sticky && old.Reason == req.Reason && old.Own != by.Admin
			if weaker || repeated {
				return old, nil
			}
		}
		return &store.Drain{Drain: engine.Drain{Reason: req.Reason, Sticky: req.Sticky, By: by.Name, At: store.Now()}, Own: !by.Admin}, nil
	})
}

// Undrain lifts a drain. Its refusals are those of Drain.
func (r *Registry) Undrain(ctx context.Context, namespace, name string, req engine.DrainRequest, by Caller) (Engine, error) {
	return r.setDrain(ctx, store.Ref{Namespace: namespace, Name: name}, req, by, func(old *store.Drain) (*store.Drain, error) {
		if old != nil && !old.Own && !by.Admin {
			return nil, engine.Errorf(engine.CodeForbidden, "an operator drained %s, so only an admin token can undrain it", name)
		}
		return nil, nil
	})
}

func (r *Registry) setDrain(
	ctx context.Context, at store.Ref, req engine.DrainRequest, by Caller, next func(*store.Drain) (*store.Drain, error),
) (Engine, error) {
	if !by.Admin && (req.BootID == "" || req.Sticky) {
		return Engine{}, engine.Errorf(engine.CodeForbidden,
			"a worker token drains only its own boot, by boot_id and not sticky: use an admin token")
	}
	b, err := r.committer.write(ctx, at, func(_ *view.EtcdState, e *view.Entry) (*store.Change, error) {
		if err := checkPin(at, e.Boot, req.BootID); err != nil {
			return nil, err
		}
		if !by.Admin && !registeredBy(e, by.Name) {
			return nil, engine.Errorf(engine.CodeForbidden,
				"token %s did not register %s: use the token that registered it, or an admin token", by.Name, at.Name)
		}
		rec := *e.Boot.Record
		drain, err := next(rec.Drain)
		if err := checkReplaces(e.Boot, &req, err == nil && drain == rec.Drain && isOutcome(drain, &req, by)); err != nil {
			return nil, err
		}
		if err != nil || drain == rec.Drain {
			return nil, err
		}
		if old := rec.Drain; old != nil && (drain == nil || drain.Sticky == old.Sticky && drain.Own == old.Own) {
			if err := r.committer.charge(at.Namespace, rec.Size); err != nil {
				return nil, err
			}
		}
		rec.Drain = drain
		event := eventOf(e.Boot, engine.KindUndrained)
		event.By = by.Name
		if drain != nil {
			event.Kind, event.Reason, event.Sticky = engine.KindDrained, drain.Reason, drain.Sticky
		}
		return &store.Change{Record: &rec, Events: []engine.FleetEvent{event}}, nil
	})
	if err == nil && b == nil {
		err = unknown(at)
	}
	return Engine{b}, err
}

// isOutcome reports whether a drain that a request leaves as it is, or nil for none, is what that caller asks for.
func isOutcome(drain *store.Drain, req *engine.DrainRequest, by Caller) bool {
	return drain == nil || drain.Reason == req.Reason && drain.Sticky == req.Sticky && drain.By == by.Name
}

// checkReplaces refuses a request that was made for another drain than b has, or for a boot that has ended since.
// A repeated one passes, as the reply to the first may have been lost.
func checkReplaces(b *view.Boot, req *engine.DrainRequest, repeated bool) error {
	drain := b.Summary.Drain
	seen, _ := time.Parse(time.RFC3339, req.Replaces) // NoDrain gives the zero time.
	switch {
	case req.Replaces == "":
		return nil
	case b.Summary.EndedForGood() && !req.Sticky && (drain == nil || !drain.Sticky):
		return down(b)
	case repeated:
		return nil
	case drain == nil && !seen.IsZero():
		return engine.Errorf(engine.CodeVersionChanged, "the drain of %s has been lifted meanwhile: look at the engine again",
			b.Summary.Name)
	case drain != nil && !drain.At.Equal(seen):
		return engine.Errorf(engine.CodeVersionChanged, "%s has been given another drain meanwhile (%q): look at the engine again",
			b.Summary.Name, drain.Reason)
	}
	return nil
}

// registeredBy reports whether a token holds a lease of the boot, and either gave its spec or has some of its ranks.
// Anyone can join a boot whose id they have read.
func registeredBy(e *view.Entry, token string) bool {
	owner := cmp.Or(e.Boot.Record.By, token)
	for l := range e.CurrentLeases {
		if l.By == token && (owner == token || len(l.Workers) > 0) {
			return true
		}
	}
	return false
}

// Evict ends a boot for good: the given one, or else the current one. req must have
// been through its Normalize. Its refusals are CodeNotFound and CodeSuperseded.
func (r *Registry) Evict(ctx context.Context, namespace, name string, req engine.EvictRequest, by Caller) error {
	at := store.Ref{Namespace: namespace, Name: name}
	_, err := r.committer.write(ctx, at, func(_ *view.EtcdState, e *view.Entry) (*store.Change, error) {
		if err := checkPin(at, e.Boot, req.BootID); err != nil || e.Boot.Summary.EndedForGood() {
			return nil, err
		}
		event := eventOf(e.Boot, engine.KindEvicted)
		event.Reason, event.By = req.Reason, by.Name
		return &store.Change{Record: endedRecord(e.Boot, engine.ReasonEvicted), Events: append(unrecordedExpiry(e.Boot), event)}, nil
	})
	return err
}
