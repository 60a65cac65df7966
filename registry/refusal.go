package registry

import (
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/diagnose"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

func unknown(at store.Ref) error {
	return uncertain{engine.Errorf(engine.CodeNotFound, "namespace %s has no engine %s: check both names, or wait for it to register",
		at.Namespace, at.Name)}
}

// superseded refuses a boot other than b.
func superseded(b *view.Boot, bootID string) error {
	s := &b.Summary
	err := engine.Errorf(engine.CodeSuperseded, "boot %s is not the current boot of %s, which is %s (generation %d, on %s): "+
		"a replaced boot never returns, so use the current one or start a new one",
		bootID, s.Name, s.BootID, s.Generation, listed(s.Hosts, len(s.Hosts)))
	err.CurrentBootID = s.BootID
	if !isRetired(b.Record, bootID) {
		return uncertain{err}
	}
	return err
}

// checkPin refuses unless bootID is empty or b's.
func checkPin(at store.Ref, b *view.Boot, bootID string) error {
	if b == nil {
		return unknown(at)
	}
	if bootID != "" && bootID != b.Summary.BootID {
		return superseded(b, bootID)
	}
	return nil
}

func down(b *view.Boot) error {
	s := &b.Summary
	way := "it cannot return; the engine must start again with a new boot_id"
	if !s.EndedForGood() {
		way = "its leases lapsed, and it returns if it registers again"
	}
	err := engine.Errorf(engine.CodeDown, "boot %s of %s is down (%s): %s", s.BootID, s.Name, s.Reason, way)
	err.Reason = s.Reason
	return err
}

func incomplete(b *view.Boot) error {
	s := &b.Summary
	switch lost := s.LostNodes(); {
	case s.Provisional:
		return engine.Errorf(engine.CodeIncomplete, "%s is starting, and its spec is not known yet: wait for it", s.Name)
	case len(s.Missing) == 0 && len(lost) > 0:
		return engine.Errorf(engine.CodeIncomplete, "%s has lost the lease of node %s: check that machine, or wait for it with wait=",
			s.Name, listed(lost, len(lost)))
	case len(s.Missing) == 0:
		return engine.Errorf(engine.CodeIncomplete,
			"%s has lost the lease of the process that registered its spec: check that process, or wait for it with wait=", s.Name)
	}
	err := engine.Errorf(engine.CodeIncomplete, "%s lacks %d of its ranks: %s. Check those processes, or wait for them with wait=",
		s.Name, b.MissingCount, listed(s.Missing, b.MissingCount))
	return lacking{err, b}
}

// lacking is a refusal that gets its boot's missing ranks only if it is read, which
// is neither under the view's lock nor for a lookup that goes on waiting.
type lacking struct {
	refusal *engine.Error
	boot    *view.Boot
}

func (l lacking) Error() string { return l.refusal.Error() }

func (l lacking) As(target any) bool {
	e, ok := target.(**engine.Error)
	if ok {
		*e = new(*l.refusal)
		(*e).Missing = l.boot.FullSummary().Missing
	}
	return ok
}

// listed gives the first few items of a total.
func listed[T any](items []T, total int) string {
	if len(items) == 0 {
		return "no host"
	}
	return diagnose.FirstFew(items, total)
}
