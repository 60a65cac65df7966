package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// ofFeeds takes the feeds in the order of their starts.
func ofFeeds(feeds []*store.FeedRecord, boots map[string]*view.Boot, now time.Time) (findings []engine.Finding) {
	lives := func(f *store.FeedRecord) bool { return f.LostAt.IsZero() }
	seen := map[[2]string]bool{}
	for i, f := range feeds {
		var found []engine.Finding
		standsIn := func(other *store.FeedRecord) bool { return lives(other) && other.SharesJobWith(f) }
		switch r := &f.Report; {
		case !lives(f) && !slices.ContainsFunc(feeds, standsIn):
			found = []engine.Finding{ofLostFeed(f, feeds)}
		case !lives(f) || slices.ContainsFunc(feeds[i+1:], standsIn): // A feed that was killed keeps its lease for a while.
		case r.Error != "":
			found = []engine.Finding{{
				Code: routerUnreachable, Severity: engine.SeverityCritical, Since: f.FaultAt, Model: r.Selector.Model,
				Detail: fmt.Sprintf("the feed cannot read the router %s: %s", r.RouterName(), r.Error),
				Advice: "Check the router, and the URL and the key that its feed has. If the router is meant to be gone, stop its feed.",
			}}
		default:
			found = slices.Concat(ofWatch(r), ofProblems(r), ofSides(f, boots), ofModels(r), ofFeedEngines(r, boots, now))
		}
		// The feeds of one router's two roles say the same of it.
		for _, finding := range found {
			if key := [2]string{finding.Code, finding.Detail}; !seen[key] {
				finding.Router, seen[key] = f.Report.RouterName(), true
				findings = append(findings, finding)
			}
		}
	}
	return findings
}

func ofLostFeed(f *store.FeedRecord, feeds []*store.FeedRecord) engine.Finding {
	r := &f.Report
	finding := engine.Finding{
		Code: feedLost, Severity: engine.SeverityWarning, Since: f.LostAt, Model: r.Selector.Model,
		Detail: fmt.Sprintf("the %s of the router %s has died or cannot reach the registry, so the router follows no restart or drain",
			strings.TrimSpace(string(r.Selector.Role)+" feed"), r.RouterName()),
		Advice: "Start a feed for that router. If the router is gone too, run `kvregistry feeds --forget " + f.PublicID() + "`.",
	}
	// A pod holds a router and its feed, and its successor has another host name.
	lastAlive := f.LostAt.Add(-time.Duration(r.TTLSeconds) * time.Second)
	for _, other := range feeds {
		o := &other.Report
		if other.LostAt.IsZero() && other.StartedAt.After(lastAlive) && o.Router == r.Router && o.Selector.Overlaps(&r.Selector) {
			finding.Severity = engine.SeverityInfo
			finding.Detail += ". A feed on " + o.Host + " has started since, and may have replaced it"
			break
		}
	}
	return finding
}

func ofWatch(r *engine.FeedReport) []engine.Finding {
	if !r.NoWatch {
		return nil
	}
	return []engine.Finding{{
		Code: feedWithoutWatch, Severity: engine.SeverityWarning, Model: r.Selector.Model,
		Detail: fmt.Sprintf("the feed of the router %s reports, but has no watch, so the router follows no restart or drain", r.RouterName()),
		Advice: "The feed's log has the cause, such as --max-watches, or a proxy that buffers the stream.",
	}}
}

// ofProblems leaves them to the finding of a stuck engine, if there is one.
func ofProblems(r *engine.FeedReport) []engine.Finding {
	if len(r.Problems) == 0 || slices.ContainsFunc(r.Engines, func(e engine.FeedEngine) bool { return e.Status == engine.FeedStuck }) {
		return nil
	}
	return []engine.Finding{{
		Code: routerProblem, Severity: engine.SeverityWarning, Model: r.Selector.Model,
		Detail: fmt.Sprintf("the feed has trouble with the router %s: %s", r.RouterName(), strings.Join(r.Problems, "; ")),
		Advice: "Read the logs of the feed and of the router.",
	}}
}

// lacks returns, by model, what the router needs before it can serve that. An empty router lacks it for "".
func lacks(r *engine.FeedReport) map[string]string {
	var unknown engine.RouterModel
	models := slices.DeleteFunc(slices.Clone(r.Models), func(m engine.RouterModel) bool {
		if m.Model == "" {
			unknown = m
		}
		return m.Model == ""
	})
	if len(models) == 0 {
		models = []engine.RouterModel{{}}
	}
	lacking := map[string]string{}
	for _, m := range models {
		// Workers that were added by hand may be of any model.
		switch prefill, decode := m.Prefill+unknown.Prefill > 0, m.Decode+unknown.Decode > 0; {
		case prefill && decode || m.Both+m.Adding+unknown.Both+unknown.Adding > 0:
		case prefill:
			lacking[m.Model] = "decode engine"
		case decode:
			lacking[m.Model] = "prefill engine"
		default:
			lacking[m.Model] = "engine"
		}
	}
	return lacking
}

// IsFaulty reports whether the router is out of reach, or lacks a side.
func IsFaulty(r *engine.FeedReport) bool { return r.Error != "" || len(lacks(r)) > 0 }

func ofSides(f *store.FeedRecord, boots map[string]*view.Boot) (findings []engine.Finding) {
	for model, lacking := range lacks(&f.Report) {
		model = cmp.Or(model, f.Report.Selector.Model)
		if lacking == "engine" && nothingToFeed(model, boots) {
			continue
		}
		if model != "" {
			lacking += " of " + model
		}
		findings = append(findings, engine.Finding{
			Code: routerCannotServe, Severity: engine.SeverityCritical, Since: f.FaultAt, Model: model,
			Detail: fmt.Sprintf("the router %s has no %s", f.Report.RouterName(), lacking),
			Advice: "`kvregistry feeds` shows the feed's filter, and why it leaves ready engines out. If none is ready, start or undrain one.",
		})
	}
	return findings
}

// nothingToFeed reports whether the engines' own findings explain an empty router, or the fleet is off on purpose.
// A model that no engine has, beside others that run, is more likely a mistake in the feed's filter.
func nothingToFeed(model string, boots map[string]*view.Boot) bool {
	var known, othersRun bool
	for _, b := range boots {
		own, ready := model == "" || b.Summary.Model.Name == model, b.Summary.State == engine.Ready
		if own && ready {
			return false
		}
		known, othersRun = known || own, othersRun || ready
	}
	return known || !othersRun
}

// ofModels finds a router that answers a request for one model with another.
func ofModels(r *engine.FeedReport) []engine.Finding {
	var models, engines []string
	// Some routers that have pairs send no request to a regular worker.
	hasPairs := slices.ContainsFunc(r.Models, func(m engine.RouterModel) bool { return m.Prefill+m.Decode > 0 })
	for _, m := range r.Models {
		if m.Model != "" && (m.Prefill+m.Decode > 0 || !hasPairs && m.Both > 0) {
			models, engines = append(models, m.Model), append(engines, m.Engines...)
		}
	}
	asked := cmp.Or(r.WantedModel, r.Selector.Model)
	if !r.MixesModels || len(models) == 0 || len(models) == 1 && (asked == "" || asked == models[0]) {
		return nil
	}
	detail := fmt.Sprintf("the router %s ignores the model of a request, and has engines of %s", r.RouterName(), FirstFew(models, len(models)))
	if asked != "" {
		detail += ", while its feed is for " + asked
	}
	return []engine.Finding{{
		Code: wrongModel, Severity: engine.SeverityCritical, Model: asked, Engines: view.Distinct(engines), Detail: detail,
		Advice: "Remove from the router the workers that its feed did not add, or stop the feed that adds them. " +
			"Each model needs a router of its own.",
	}}
}

// IsAbout reports whether a feed's entry is about an engine's present boot.
func IsAbout(e *engine.FeedEngine, b *view.Boot) bool {
	return e.BootID == "" || e.BootID == b.Summary.BootID
}

// ofFeedEngines makes one finding of the engines that have one status for one reason. Each failed engine has its own.
func ofFeedEngines(r *engine.FeedReport, boots map[string]*view.Boot, now time.Time) (findings []engine.Finding) {
	var (
		groups [][]*engine.FeedEngine
		index  = map[[3]string]int{}
	)
	for i := range r.Engines {
		e := &r.Engines[i]
		// The report can be behind the registry. Only a stuck worker outlasts its engine.
		b := boots[e.Name]
		if e.Status == engine.FeedWaiting || e.Status != engine.FeedStuck && (b == nil || !IsAbout(e, b) || b.Summary.State != engine.Ready) {
			continue
		}
		key := [3]string{string(e.Status), e.Why()}
		if e.Status == engine.FeedFailed {
			key[2] = e.Name
		}
		if _, seen := index[key]; !seen {
			index[key], groups = len(groups), append(groups, nil)
		}
		groups[index[key]] = append(groups[index[key]], e)
	}
	for _, group := range groups {
		findings = append(findings, ofFeedGroup(r, group, boots, now))
	}
	return findings
}

func ofFeedGroup(r *engine.FeedReport, group []*engine.FeedEngine, boots map[string]*view.Boot, now time.Time) engine.Finding {
	first, f := group[0], engine.Finding{Code: engineHeld, Severity: engine.SeverityWarning}
	for _, e := range group {
		f.Engines, f.Since = append(f.Engines, e.Name), earliest(f.Since, e.Since)
	}
	f.Engines = view.Distinct(f.Engines)
	names, router := FirstFew(f.Engines, len(f.Engines)), r.RouterName()
	f.Detail = fmt.Sprintf("the feed keeps %s out of the router %s: %s", names, router, first.Why())
	f.Producer, f.Consumer = pairOf(boots[first.Name], boots[first.Against])
	switch first.Status {
	case engine.FeedFailed:
		probe := "--all"
		if f.Producer != "" {
			probe = f.Producer + " " + f.Consumer
		}
		f.Code = probeFailed
		f.Advice = "Run `kvregistry probe " + probe + "`, and check the transfer network between them and its firewall. " +
			"The feed tries again, and adds the engine once a request works."
	case engine.FeedStuck:
		f.Code, f.Detail = routerStuck, fmt.Sprintf("the router %s is stuck on %s: %s", router, names, first.Why())
		if len(r.Problems) > 0 {
			f.Detail += " (" + r.Problems[0] + ")"
		}
		f.Advice = "Check that the router can reach the engine, and read its log. A router that restarts is refilled."
	case engine.FeedMismatched:
		f.Code, f.Detail = wrongPairs, fmt.Sprintf("the router %s has %s, although %s", router, names, first.Why())
		f.Advice = "Requests through such a pair fail, or are answered wrongly. " +
			"Remove from the router what its feed did not add, and run the feed without --pairing warn."
	case engine.FeedRefused:
		f.Advice = "Correct the engine, or give the feed a filter that leaves it out."
	default:
		f.Advice = "In a rollout, this passes once the feed switches pools. Otherwise stop these engines, or give them a router of their own."
		if f.Since.IsZero() || now.Sub(f.Since) <= recently {
			f.Severity = engine.SeverityInfo
		}
	}
	return f
}

// pairOf names two engines in the order of a transfer, or neither if they make none.
func pairOf(a, b *view.Boot) (producer, consumer string) {
	switch {
	case a == nil || b == nil:
		return "", ""
	case a.Summary.Role.Produces() && b.Summary.Role.Consumes():
		return a.Summary.Name, b.Summary.Name
	case b.Summary.Role.Produces() && a.Summary.Role.Consumes():
		return b.Summary.Name, a.Summary.Name
	default:
		return "", ""
	}
}
