package routers

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	routerTimeout = 10 * time.Second
	// retryPause keeps a change that the router refuses from being sent at every step.
	retryPause = 2 * time.Second
	// fastPollFor is how long a job is polled fast. Adding a worker that the router
	// cannot reach goes on for half an hour.
	fastPollFor = 10 * time.Second
	// firstPollAfter keeps the polls of many jobs out of a switch of pools, which the list alone shows.
	firstPollAfter = 50 * time.Millisecond
	// maxPosts bounds the additions that wait for the router's reply.
	maxPosts = 32
)

// GatewayOptions configure a router that is fed over HTTP.
type GatewayOptions struct {
	URL string
	// Owner marks this feed's workers. Any others are left alone.
	Owner string
	// APIKey is for the router's /workers routes, and WorkerAPIKey is what the router shows the engines.
	APIKey, WorkerAPIKey string
	// Probe says how to dial the engines. With nil, none is dialed.
	Probe *ProbeOptions
	Log   *slog.Logger
}

// gateway reconciles a router that has the /workers routes.
type gateway struct {
	GatewayOptions
	api  workerAPI
	vllm bool
	// changes holds, by canonical endpoint, the changes in progress.
	// The router's jobs run in any order, so an endpoint has one change at a time.
	changes map[string]*change
	posts   errgroup.Group
	reach   *reach

	// These are from the last Inspect. present is by canonical endpoint.
	present map[string][]listedWorker
	filter  string
	routers int
	// routersAt is when the router last gave that count.
	routersAt time.Time
}

type listedWorker struct {
	worker
	mine bool
}

type action string

const (
	adding      action = "adding"
	removing    action = "removing"
	relabelling action = "relabelling"
)

type change struct {
	action action
	target Target
	jobs   []string
	since  time.Time
	err    error
	// reply is set until the router has answered an addition.
	reply chan jobReply
	// unchecked marks the addition of an engine that has not answered the feed.
	unchecked bool
}

func (c *change) overdue() bool { return time.Since(c.since) > fastPollFor }

type jobReply struct {
	job string
	err error
}

// NewSGLangRouter returns a Router for sglang-router or SMG.
func NewSGLangRouter(o GatewayOptions) (Router, error) { return newGateway(o, false) }

// NewVLLMRouter returns a Router for a vllm-router that runs with --enable-igw.
func NewVLLMRouter(o GatewayOptions) (Router, error) { return newGateway(o, true) }

func newGateway(o GatewayOptions, vllm bool) (Router, error) {
	u, err := url.Parse(strings.TrimSpace(o.URL))
	switch {
	case err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" || u.RawQuery != "" || u.Fragment != "":
		return nil, fmt.Errorf("the router's URL is %q: want one such as http://127.0.0.1:30000", o.URL)
	case u.User != nil:
		return nil, fmt.Errorf("the router's URL is %q: give the credentials as its API key", u.Redacted())
	}
	// No proxy from the environment, as for the registry.
	client := &http.Client{Timeout: routerTimeout, Transport: &http.Transport{IdleConnTimeout: time.Minute}}
	api := workerAPI{client, strings.TrimRight(u.String(), "/"), o.APIKey}
	g := &gateway{GatewayOptions: o, api: api, vllm: vllm, changes: map[string]*change{}, reach: newReach(o.Probe)}
	g.posts.SetLimit(maxPosts)
	return g, nil
}

func (g *gateway) Close() {
	_ = g.posts.Wait()
	g.reach.close()
	g.api.client.CloseIdleConnections()
}

func (g *gateway) Recall(context.Context) ([]Target, error) {
	var targets []Target
	for _, workers := range g.present {
		if workers[0].mine {
			targets = append(targets, workers[0].target())
		}
	}
	return targets, nil
}

func (g *gateway) Sync(ctx context.Context, targets []Target) (p Progress) {
	wanted := map[string]Target{}
	for _, t := range targets {
		wanted[engine.CanonicalEndpoint(t.URL)] = t
	}
	g.removeStale(ctx, wanted)
	var missing []Target
	for _, t := range targets {
		key := engine.CanonicalEndpoint(t.URL)
		if err := g.warningFor(t, g.present[key]); err != nil {
			p.Problems = append(p.Problems, err)
		}
		switch {
		case !g.isFree(key):
		case len(g.present[key]) == 0:
			missing = append(missing, t)
		case t.Pool != "":
			g.relabel(ctx, key, t)
		}
	}
	p.Problems = append(p.Problems, g.addSome(ctx, missing)...)
	p.Problems = append(p.Problems, g.idleRegulars(ctx)...)
	p.Busy = g.reach.endStep()
	return g.withPending(p)
}

// removeStale leaves a prefill and a decode until last, so that a pool that is switched off serves to the end.
func (g *gateway) removeStale(ctx context.Context, wanted map[string]Target) {
	var leaving []Target
	stale := map[string][]listedWorker{}
	for _, key := range slices.Sorted(maps.Keys(g.present)) {
		t, ok := wanted[key]
		stale[key] = slices.DeleteFunc(slices.Clone(g.present[key]), func(w listedWorker) bool {
			lacksModel := w.Model == unknownModel && g.namesModel(t)
			return !w.mine || ok && t.Boots.same(w.target().Boots) && !lacksModel
		})
		if len(stale[key]) > 0 && g.isFree(key) {
			leaving = append(leaving, stale[key][0].target())
		}
	}
	for _, t := range slices.Backward(alternateRoles(leaving)) {
		key := engine.CanonicalEndpoint(t.URL)
		c := g.begin(removing, key, t)
		for _, w := range stale[key] {
			id := w.ID
			if g.vllm {
				id = w.URL
			}
			c.record(g.api.remove(ctx, id))
		}
	}
}

// alternateRoles orders workers so that the first two can already serve a request.
func alternateRoles(targets []Target) []Target {
	byRole := map[engine.Role][]Target{}
	for _, t := range targets {
		byRole[t.Role] = append(byRole[t.Role], t)
	}
	var ordered []Target
	for i := 0; len(ordered) < len(targets); i++ {
		for _, role := range slices.Sorted(maps.Keys(byRole)) {
			if i < len(byRole[role]) {
				ordered = append(ordered, byRole[role][i])
			}
		}
	}
	return ordered
}

// relabel changes a worker's pool in place, where the router obeys it, so that the worker goes on serving.
func (g *gateway) relabel(ctx context.Context, key string, t Target) {
	var c *change
	for _, w := range g.present[key] {
		if w.mine && w.Pairing != "" && w.Status != statusDraining && w.label(labelPool) != t.Pool {
			if c == nil {
				c = g.begin(relabelling, key, t)
			}
			c.record(g.api.relabel(ctx, w.ID, t.Pool))
		}
	}
}

func (g *gateway) begin(a action, key string, t Target) *change {
	details := []any{"url", t.URL, "role", string(t.Role), "boots", t.Boots.String()}
	if t.Pool != "" {
		details = append(details, "pool", t.Pool)
	}
	g.Log.Info(string(a)+" a worker", details...)
	g.changes[key] = &change{action: a, target: t, since: time.Now()}
	return g.changes[key]
}

// isFree reports whether the endpoint can take another change.
func (g *gateway) isFree(key string) bool {
	c := g.changes[key]
	return c == nil || c.err != nil && time.Since(c.since) > retryPause
}

func (g *gateway) pollJobs(ctx context.Context) {
	for key, c := range g.changes {
		select {
		case r := <-c.reply:
			c.reply = nil
			c.record(r.job, r.err)
		default:
		}
		c.jobs = slices.DeleteFunc(c.jobs, func(job string) bool {
			if time.Since(c.since) < firstPollAfter {
				return false
			}
			running, err := g.api.running(ctx, job)
			if err != nil {
				c.err, c.since = err, time.Now()
			}
			return !running
		})
		if c.reply == nil && len(c.jobs) == 0 && c.err == nil {
			delete(g.changes, key)
		}
	}
}

// withPending adds the state of the changes in progress to p.
func (g *gateway) withPending(p Progress) Progress {
	for key, c := range g.changes {
		switch age := time.Since(c.since); {
		case c.err != nil && age > retryPause: // It was not tried again, so it is no longer wanted.
			delete(g.changes, key)
		case c.err != nil:
			p.Problems = append(p.Problems, fmt.Errorf("%s %s: %w", c.action, c.target.URL, c.err))
		case c.overdue():
			p.Problems = append(p.Problems,
				fmt.Errorf("%s %s: the router is not done after %v; can it reach the engine?", c.action, c.target.URL, fastPollFor))
		default:
			p.Busy = true
		}
	}
	return p
}

func (c *change) record(job string, err error) {
	c.since = time.Now()
	if err != nil {
		c.err = err
	} else if job != "" {
		c.jobs = append(c.jobs, job)
	}
}
