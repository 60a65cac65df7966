package diagnose

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// member is an engine with the release that it runs, or is taken to be loading.
type member struct {
	*view.Boot
	store.Tenure
}

// rollouts returns the models whose engines are going over to another release, by name.
func rollouts(boots []*view.Boot) (found []engine.Rollout) {
	byModel := map[string][]member{}
	for _, b := range boots {
		if !b.Summary.Provisional {
			release := store.ReleaseOf(&b.Summary.Spec)
			byModel[release.Model] = append(byModel[release.Model], member{b, b.Record.TenureWith(release)})
		}
	}
	arrivalsByModel := map[string]map[store.Release]time.Time{}
	for model, members := range byModel {
		arrivalsByModel[model] = arrivals(members)
	}
	for _, b := range boots {
		if !b.Summary.Provisional || b.Summary.State == engine.Down {
			continue
		}
		if release := loading(b, arrivalsByModel); release.Model != "" {
			byModel[release.Model] = append(byModel[release.Model], member{b, b.Record.TenureWith(release)})
		}
	}
	for _, model := range slices.Sorted(maps.Keys(byModel)) {
		if rollout, ok := rolloutOf(byModel[model]); ok {
			found = append(found, rollout)
		}
	}
	return found
}

// arrivals says when each release last came in: when it was first seen, or a name changed to it. A restart moves neither.
func arrivals(members []member) map[store.Release]time.Time {
	at := map[store.Release]time.Time{}
	for _, m := range members {
		if first, seen := at[m.Release]; !seen || m.Since.Before(first) {
			at[m.Release] = m.Since
		}
	}
	for _, m := range members {
		if m.Changed && m.Since.After(at[m.Release]) {
			at[m.Release] = m.Since
		}
	}
	return at
}

// newest returns the release that came in last among those that pass.
func newest(arrived map[store.Release]time.Time, pass func(store.Release) bool) (last store.Release, ok bool) {
	for release, at := range arrived {
		if pass(release) && (!ok || cmp.Or(at.Compare(arrived[last]), strings.Compare(label(release), label(last))) > 0) {
			last, ok = release, true
		}
	}
	return last, ok
}

// loading completes a provisional spec's release: from the name's last one, or else from the model's newest, if that fits what is given.
func loading(b *view.Boot, arrived map[string]map[store.Release]time.Time) store.Release {
	given := store.ReleaseOf(&b.Summary.Spec)
	fits := func(r store.Release) bool {
		return cmp.Or(given.Model, r.Model) == r.Model && cmp.Or(given.Revision, r.Revision) == r.Revision &&
			cmp.Or(given.Weights, r.Weights) == r.Weights && cmp.Or(given.EngineVersion, r.EngineVersion) == r.EngineVersion
	}
	if last := b.Record.LastTenure; last != nil {
		if fits(last.Release) {
			return last.Release
		}
		given.Model = cmp.Or(given.Model, last.Model)
	}
	if release, ok := newest(arrived[given.Model], fits); ok {
		return release
	}
	return given
}

func rolloutOf(members []member) (_ engine.Rollout, underWay bool) {
	live := slices.DeleteFunc(slices.Clone(members), func(m member) bool { return m.Summary.State == engine.Down })
	running := map[store.Release]bool{}
	for _, m := range live {
		running[m.Release] = true
	}
	target, _ := newest(arrivals(members), func(r store.Release) bool { return running[r] })
	var otherEnded time.Time
	for _, m := range members {
		if m.Release != target && m.DownAt.After(otherEnded) {
			otherEnded = m.DownAt
		}
	}
	rollout := engine.Rollout{Model: target.Model, Release: label(target), Engines: len(live)}
	underWay = len(running) > 1
	for _, m := range live {
		if m.Release != target {
			continue
		}
		rollout.Updated++
		switch s := &m.Summary; {
		case s.State == engine.Ready:
			rollout.Ready++
		case s.Reason == engine.ReasonStarting || s.State == engine.Incomplete:
			// The last step: it takes the place of another release, under the same name or a new one.
			underWay = underWay || m.Changed && m.Since.Equal(s.StartedAt) || s.StartedAt.Sub(otherEnded) < recently
		}
	}
	return rollout, underWay
}

func label(r store.Release) string {
	var parts []string
	if r.Weights != "" {
		parts = append(parts, "weights "+fleet.ShortWeights(r.Weights))
	} else if r.Revision != "" {
		parts = append(parts, r.Revision)
	}
	if r.EngineVersion != "" {
		parts = append(parts, "version "+r.EngineVersion)
	}
	return cmp.Or(strings.Join(parts, ", "), "no revision")
}
