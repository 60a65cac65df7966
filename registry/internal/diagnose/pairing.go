package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// ofPairing returns what is wrong with the pools, and with the engines and models that have none.
func ofPairing(engines []*engine.Summary, pools plan.Pools, boots map[string]*view.Boot, conflicts []engine.Finding) []engine.Finding {
	var findings []engine.Finding
	serving := map[string]bool{}
	for i := range pools.Pools {
		serving[pools.Pools[i].Model] = true
		findings = append(findings, ofPool(&pools.Pools[i], boots)...)
	}
	for _, s := range engines {
		serving[s.Model.Name] = serving[s.Model.Name] || s.State == engine.Ready && fleet.IsStandalone(&s.Spec)
	}
	stalled := map[string][]*view.Boot{}
	for _, s := range engines {
		if s.Model.Name != "" && !serving[s.Model.Name] {
			stalled[s.Model.Name] = append(stalled[s.Model.Name], boots[s.Name])
		}
	}
	misnamed := fleet.FindMisnamed(engines)
	for model, members := range stalled {
		if !wanted(members) {
			continue
		}
		f := ofStalledModel(model, members)
		for _, c := range conflicts { // One more engine would meet the same conflict.
			if slices.ContainsFunc(c.Engines, func(name string) bool { return boots[name].Summary.Model.Name == model }) {
				f.Advice = "Settle the conflict first: " + c.Detail + "."
			}
		}
		if m, ok := misnamed[model]; ok {
			f.Detail, f.Advice = f.Detail+". "+m.String(), fleet.ServedNameAdvice
			f.Producer, f.Consumer = m.Engine.Name, m.Other.Name
			if m.Other.Role.Produces() {
				f.Producer, f.Consumer = f.Consumer, f.Producer
			}
		}
		findings = append(findings, f)
	}
	needsNoPartner := func(u plan.Unpaired) bool { return fleet.IsStandalone(&boots[u.Name].Summary.Spec) }
	return append(findings, ofUnpaired(slices.DeleteFunc(slices.Clone(pools.Unpaired), needsNoPartner))...)
}

// wanted reports whether a model should be serving: it has a live engine, or its last one died.
func wanted(members []*view.Boot) bool {
	if slices.ContainsFunc(members, func(b *view.Boot) bool { return b.Summary.State != engine.Down }) {
		return true
	}
	last := slices.MaxFunc(members, func(a, b *view.Boot) int { return a.DownAt.Compare(b.DownAt) })
	return slices.ContainsFunc(members, func(b *view.Boot) bool { return b.DownAt.Equal(last.DownAt) && !shutDown(&b.Summary) })
}

func ofStalledModel(model string, members []*view.Boot) engine.Finding {
	f := engine.Finding{Code: cannotServe, Severity: engine.SeverityCritical, Model: model}
	var (
		prefill, decode bool
		// A side has been lacking since its last engine left.
		prefillLeft, decodeLeft time.Time
	)
	for _, b := range members {
		s := &b.Summary
		if !shutDown(s) {
			f.Engines = append(f.Engines, s.Name)
		}
		if s.State == engine.Ready {
			prefill, decode = prefill || s.Role.Produces(), decode || s.Role.Consumes()
			continue
		}
		if s.Role.Produces() && outSince(b).After(prefillLeft) {
			prefillLeft = outSince(b)
		}
		if s.Role.Consumes() && outSince(b).After(decodeLeft) {
			decodeLeft = outSince(b)
		}
	}
	f.Since = earliest(prefillLeft, decodeLeft)
	slices.Sort(f.Engines)
	lacks := "no ready engine"
	f.Advice = "Start one, or undrain one. `kvregistry events` shows where the others went."
	switch {
	case prefill && decode:
		lacks, f.Advice = "no ready prefill and decode engines that pair",
			"`kvregistry pools` shows why. Start an engine that matches the other side."
		f.Since = slices.MaxFunc([]time.Time{prefillLeft, decodeLeft}, time.Time.Compare)
	case prefill:
		lacks, f.Since = "no ready decode engine", decodeLeft
	case decode:
		lacks, f.Since = "no ready prefill engine", prefillLeft
	}
	f.Detail = fmt.Sprintf("%s cannot serve: it has %s", model, lacks)
	return f
}

// ofUnpaired makes one finding of the engines that fail with the same engine for the same reasons.
func ofUnpaired(all []plan.Unpaired) (findings []engine.Finding) {
	index := map[string]int{}
	for _, u := range all {
		if u.Against == "" { // Its model has no other side, which is a finding of its own.
			continue
		}
		why := fmt.Sprintf("cannot pair with %s: %s", u.Against, details(u.Reasons))
		key := string(u.Role) + "\n" + u.Revision + "\n" + u.Weights + "\n" + why
		if _, seen := index[key]; !seen {
			f := engine.Finding{
				Code: unpaired, Severity: engine.SeverityWarning, Model: u.Model, Revision: u.Revision, Producer: u.Name,
				Consumer: u.Against, Detail: why,
				Advice: "Start a partner with the same settings, or correct these. " +
					"In a rollout, this passes once the new version has both sides.",
			}
			if !u.Role.Produces() {
				f.Producer, f.Consumer = f.Consumer, f.Producer
			}
			index[key], findings = len(findings), append(findings, f)
		}
		findings[index[key]].Engines = append(findings[index[key]].Engines, u.Name)
	}
	for i, f := range findings {
		findings[i].Detail = FirstFew(f.Engines, len(f.Engines)) + " " + f.Detail
	}
	return findings
}

func ofPool(pool *plan.Pool, boots map[string]*view.Boot) (findings []engine.Finding) {
	names := view.Distinct(slices.Concat(pool.Prefill, pool.Decode))
	if !slices.ContainsFunc(names, func(name string) bool { return !fleet.IsStandalone(&boots[name].Summary.Spec) }) {
		return nil // No KV moves between them.
	}
	add := func(code string, severity engine.Severity, detail, advice string) {
		findings = append(findings, engine.Finding{
			Code: code, Severity: severity, Engines: names, Model: pool.Model, Revision: pool.Revision,
			Detail: fmt.Sprintf("pool %s of %s %s", pool.ID, fleet.ModelName(pool.Model, pool.Revision, pool.Weights), detail),
			Advice: advice,
		})
	}
	if len(pool.Warnings) > 0 {
		// Many working fleets differ in such things as the context length. A doubt about the transfer itself is graver.
		severity := engine.SeverityInfo
		if slices.ContainsFunc(pool.Warnings, func(doubt engine.Mismatch) bool { return doubt.Code != plan.ModelMismatch }) {
			severity = engine.SeverityWarning
		}
		add(doubtfulPairs, severity, "serves, with doubts: "+details(pool.Warnings),
			"Send a request through such a pair, or make the two sides alike.")
	}
	members := make([]*engine.Summary, len(names))
	for i, name := range names {
		members[i] = &boots[name].Summary
	}
	if fields := plan.Unchecked(members); len(fields) > 0 {
		add(uncheckedPairs, engine.SeverityInfo, "pairs without a check of "+strings.Join(fields, ", "),
			"Give these in the engines' specs. An agent's --dry-run shows what it learns.")
	}
	return append(findings, ofLoopback(members)...)
}

// ofLoopback names the members of a pool that others of it cannot dial.
func ofLoopback(members []*engine.Summary) (findings []engine.Finding) {
	elsewhere := map[string]int{} // By node, so that a pool on one machine is gone through once.
	for _, e := range members {
		host := plan.LoopbackHost(e)
		if host == "" || len(e.Nodes) == 0 {
			continue
		}
		node := e.Nodes[0].Name
		if _, known := elsewhere[node]; !known {
			elsewhere[node] = slices.IndexFunc(members, func(peer *engine.Summary) bool { return plan.IsElsewhere(peer, e) })
		}
		if i := elsewhere[node]; i >= 0 {
			findings = append(findings, engine.Finding{
				Code: onLoopback, Severity: engine.SeverityWarning, Engines: []string{e.Name}, Model: e.Model.Name,
				Detail: fmt.Sprintf("%s is at %s, which %s on another machine cannot dial", e.Name, host, members[i].Name),
				Advice: "Give the engine --host 0.0.0.0, and no variable that names loopback.",
			})
		}
	}
	return findings
}

func details(reasons []engine.Mismatch) string {
	texts := make([]string, len(reasons))
	for i, r := range reasons {
		texts[i] = r.Detail
	}
	return strings.Join(texts, "; ")
}

// ofClaims also counts the side channels of an engine that has lately crashed, as vLLM does if it cannot bind one.
func ofClaims(boots []*view.Boot, byName map[string]*view.Boot, now time.Time) (findings []engine.Finding) {
	claimants := make([]*engine.Summary, len(boots))
	for i, b := range boots {
		s := &b.Summary
		claimants[i] = s
		if s.State == engine.Down && s.Reason == engine.ReasonCrashed && now.Sub(b.DownAt) <= recently {
			claimants[i] = &engine.Summary{Name: s.Name, Nodes: s.Nodes}
		}
	}
	for _, c := range plan.Conflicts(claimants) {
		if !overlap(c.Engines, byName) {
			continue
		}
		advice := "Peers may reach the wrong engine. Stop or evict the one that is left over, or give each its own."
		if c.Kind == "worker_address" {
			advice += " NIXL's side channel is VLLM_NIXL_SIDE_CHANNEL_PORT plus the DP rank."
		}
		findings = append(findings, engine.Finding{
			Code: conflict, Severity: engine.SeverityWarning, Engines: c.Engines, Detail: c.String(), Advice: advice,
		})
	}
	return findings
}

// overlap reports whether a live one of the engines has run at the same time as another.
func overlap(names []string, boots map[string]*view.Boot) bool {
	var live []time.Time
	var lastEnd time.Time
	for _, name := range names {
		if b := boots[name]; b.Summary.State != engine.Down {
			live = append(live, b.Summary.StartedAt)
		} else if b.DownAt.After(lastEnd) {
			lastEnd = b.DownAt
		}
	}
	return len(live) > 1 || len(live) == 1 && live[0].Before(lastEnd)
}
