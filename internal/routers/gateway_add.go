package routers

import (
	"cmp"
	"context"
	"fmt"
	"net/http"

	"github.com/kvregistry/kvregistry/engine"
)

// The jobs that a router runs at once. Adding an engine that does not answer takes
// one for half an hour, and when all are taken, the router removes no worker either.
const (
	sglangRouterJobs = 10
	otherRouterJobs  = 200
)

// addSome starts as many additions as leave the router room for removals. A few start
// unchecked, as the router may reach engines that the feed cannot. The others wait until their engine answers.
func (g *gateway) addSome(ctx context.Context, missing []Target) (problems []error) {
	jobs := otherRouterJobs
	if g.routers > 0 {
		jobs = sglangRouterJobs
	}
	// The smaller share leaves room for what an earlier feed, or a second one, has got stuck.
	room, uncheckedRoom := 2*jobs, jobs*3/10
	if g.Probe == nil {
		uncheckedRoom = jobs * 8 / 10
	}
	stuck := false
	for _, c := range g.changes {
		if c.action != adding || c.err != nil {
			continue
		}
		if !c.overdue() {
			room--
		}
		if c.unchecked {
			uncheckedRoom--
			stuck = stuck || c.overdue()
		}
	}
	for _, t := range alternateRoles(missing) {
		switch {
		case room <= 0:
			return problems
		case uncheckedRoom > 0:
			g.add(ctx, t, true)
			room--
			uncheckedRoom--
		case g.reach.answers(ctx, t):
			g.add(ctx, t, false)
			room--
		case stuck:
			problems = append(problems, fmt.Errorf("%s is not added until it answers the feed: the router is stuck on other engines that do not answer", t.URL))
		}
	}
	return problems
}

// add does not wait for the reply: vllm-router first asks the engine for its model,
// and an engine that hangs must not hold up the removal of a dead one.
func (g *gateway) add(ctx context.Context, t Target, unchecked bool) {
	w, reply := workerOf(t, g.Owner, g.filter), make(chan jobReply, 1)
	w.APIKey = g.WorkerAPIKey
	if g.posts.TryGo(func() error {
		w.Model = g.modelOf(ctx, t)
		job, err := g.api.add(ctx, w)
		reply <- jobReply{job, err}
		return nil
	}) {
		c := g.begin(adding, engine.CanonicalEndpoint(t.URL), t)
		c.reply, c.unchecked = reply, unchecked
	}
}

// namesModel reports whether modelOf is sure to have a name for t.
func (g *gateway) namesModel(t Target) bool {
	return g.vllm && g.WorkerAPIKey != "" && t.Spec != nil && t.Spec.Model.Name != unknownModel
}

// modelOf returns the model to post, or "" if the router can find it out. vllm-router asks
// without the engine's key. The engine comes first, as its served name may not be the registry's.
func (g *gateway) modelOf(ctx context.Context, t Target) string {
	if !g.vllm || g.WorkerAPIKey == "" {
		return ""
	}
	var served, registered string
	if g.reach != nil {
		var models struct {
			Data []struct {
				ID string `json:"id"`
			} `json:"data"`
		}
		_, err := workerAPI{g.reach.prober.client, t.URL, g.WorkerAPIKey}.call(ctx, http.MethodGet, "/v1/models", nil, &models)
		if err == nil && len(models.Data) > 0 && models.Data[0].ID != unknownModel && len(models.Data[0].ID) <= maxLabelBytes {
			served = models.Data[0].ID
		}
	}
	if t.Spec != nil {
		registered = t.Spec.Model.Name
	}
	return cmp.Or(served, registered)
}

// reach probes the engines that it is asked about, for as long as each step asks. A nil reach dials none.
type reach struct {
	prober *prober
	// probes and asked are by URL.
	probes map[string]*probe
	asked  map[string]bool
}

func newReach(o *ProbeOptions) *reach {
	if o == nil {
		return nil
	}
	return &reach{prober: newProber(*o, func() {}), probes: map[string]*probe{}, asked: map[string]bool{}}
}

// answers does not wait, so it is false until the first probe is back.
func (r *reach) answers(ctx context.Context, t Target) bool {
	if r == nil {
		return false
	}
	r.asked[t.URL] = true
	if r.probes[t.URL] == nil {
		r.probes[t.URL] = r.prober.start(ctx, t)
	}
	return r.probes[t.URL].latest().answering()
}

// endStep stops the probes that were not asked about, and reports whether a first answer is still to come.
func (r *reach) endStep() (waiting bool) {
	if r == nil {
		return false
	}
	for url, p := range r.probes {
		if !r.asked[url] {
			p.stop()
			delete(r.probes, url)
		} else if result := p.latest(); !result.everAnswered && result.failures == 0 {
			waiting = true
		}
	}
	clear(r.asked)
	return waiting
}

// close returns when the probes are over, which end with the ctx of answers.
func (r *reach) close() {
	if r != nil {
		r.prober.running.Wait()
	}
}
