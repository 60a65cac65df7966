package registry

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/diagnose"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// feedEvents says what a report means, in at most three events. before is the last report of that router, or nil.
func feedEvents(s *view.EtcdState, namespace string, before, next *store.FeedRecord) (events []engine.FleetEvent) {
	add := func(kind engine.FleetEventKind, names []string, reason string) {
		if len(names) > 0 {
			events = append(events, engine.FleetEvent{
				At: store.Now(), Kind: kind, Router: next.Report.RouterName(), Engines: view.Distinct(names), Reason: engine.FeedText(reason),
			})
		}
	}
	var (
		was, now = &engine.FeedReport{}, &next.Report
		switches int
	)
	if before != nil {
		was = &before.Report
		if before.ID == next.ID && was.Switch != nil {
			switches = was.Switch.Number
		}
	}
	if last := now.Switch; last != nil && last.Number > switches {
		reason := fmt.Sprintf("from %s to %s", diagnose.FirstFew(last.Old, len(last.Old)), diagnose.FirstFew(last.New, len(last.New)))
		if n := last.Number - switches; n > 1 {
			reason += fmt.Sprintf(", the last of %d switches", n)
		}
		add(engine.KindSwitched, slices.Concat(last.Old, last.New), reason)
	}

	var held, reasons, released []string
	heldFor := map[string][]string{}
	for _, e := range holdsOnlyIn(now, was) {
		held, heldFor[e.Why()] = append(held, e.Name), append(heldFor[e.Why()], e.Name)
	}
	for reason, names := range heldFor {
		if len(heldFor) > 1 {
			reason = diagnose.FirstFew(names, len(names)) + ": " + reason
		}
		reasons = append(reasons, reason)
	}
	for _, e := range holdsOnlyIn(was, now) {
		// One that has left, or that the report has no room for, was not let in.
		b := s.Boot(store.Ref{Namespace: namespace, Name: e.Name})
		if b != nil && b.Summary.State == engine.Ready && diagnose.IsAbout(&e, b) && now.Omitted == 0 && !slices.Contains(held, e.Name) {
			released = append(released, e.Name)
		}
	}
	add(engine.KindHeld, held, strings.Join(view.Distinct(reasons), "; "))
	add(engine.KindReleased, released, "")
	return events
}

// holdsOnlyIn returns the engines that one report holds back, and that the other does not hold in the same way.
func holdsOnlyIn(report, other *engine.FeedReport) []engine.FeedEngine {
	return slices.DeleteFunc(slices.Clone(report.Engines), func(e engine.FeedEngine) bool {
		return !e.Status.Holds() || slices.ContainsFunc(other.Engines, func(o engine.FeedEngine) bool {
			return o.Name == e.Name && o.BootID == e.BootID && o.Status == e.Status
		})
	})
}
