package routers

import (
	"context"
	"fmt"
	"log/slog"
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
	Log                  *slog.Logger
}

// gateway reconciles a router that has the /workers routes.
type gateway struct {
	GatewayOptions
	api  workerAPI
	vllm bool
	// changes holds, by canonical endpoint, the additions and removals in progress.
	// The router's jobs run in any order, so an endpoint has one change at a time.
	changes map[string]*change
	posts   errgroup.Group
}

type change struct {
	what  string
	jobs  []string
	since time.Time
	err   error
	// reply is set until the router has answered an addition.
	reply chan jobReply
}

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
	g := &gateway{GatewayOptions: o, api: api, vllm: vllm, changes: map[string]*change{}}
	g.posts.SetLimit(maxPosts)
	return g, nil
}

func (g *gateway) Close() {
	_ = g.posts.Wait()
	g.api.client.CloseIdleConnections()
}

func (g *gateway) Recall(ctx context.Context) ([]Target, error) {
	listed, err := g.api.list(ctx)
	var targets []Target
	for _, w := range listed {
		if g.owns(w) {
			targets = append(targets, w.target())
		}
	}
	return targets, err
}

func (g *gateway) owns(w worker) bool { return w.label(labelOwner) == g.Owner }

func (g *gateway) Sync(ctx context.Context, targets []Target) (p Progress) {
	// Jobs are polled before the list is read, so that it shows the effect of those that are over.
	g.pollJobs(ctx)
	listed, err := g.api.list(ctx)
	if err != nil {
		return Progress{Problems: []error{err}}
	}
	present, wanted := map[string][]worker{}, map[string]Target{}
	for _, w := range listed {
		key := engine.CanonicalEndpoint(w.target().URL)
		present[key] = append(present[key], w)
	}
	for _, t := range targets {
		wanted[engine.CanonicalEndpoint(t.URL)] = t
	}
	for key, workers := range present {
		stale := slices.DeleteFunc(slices.Clone(workers), func(w worker) bool {
			t, ok := wanted[key]
			return !g.owns(w) || ok && t.Boots.same(w.target().Boots)
		})
		if len(stale) > 0 && g.isFree(key) {
			g.changes[key] = g.remove(ctx, stale)
		}
	}
	for _, t := range targets {
		key := engine.CanonicalEndpoint(t.URL)
		if err := g.warningFor(t, present[key]); err != nil {
			p.Problems = append(p.Problems, err)
		}
		if len(present[key]) == 0 && g.isFree(key) {
			g.add(ctx, key, t)
		}
	}
	return g.withPending(p)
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
			p.Problems = append(p.Problems, fmt.Errorf("%s: %w", c.what, c.err))
		case age > fastPollFor:
			p.Problems = append(p.Problems, fmt.Errorf("%s: the router is not done after %v; can it reach the engine?", c.what, fastPollFor))
		default:
			p.Busy = true
		}
	}
	return p
}

// add does not wait for the reply: vllm-router first asks the engine for its model,
// and an engine that hangs must not hold up the removal of a dead one.
func (g *gateway) add(ctx context.Context, key string, t Target) {
	w, reply := workerOf(t, g.Owner), make(chan jobReply, 1)
	w.APIKey = g.WorkerAPIKey
	if g.posts.TryGo(func() error {
		job, err := g.api.add(ctx, w)
		reply <- jobReply{job, err}
		return nil
	}) {
		g.Log.Info("adding a worker", "url", t.URL, "role", string(t.Role), "boots", t.Boots.String())
		g.changes[key] = &change{what: "adding " + t.URL, since: time.Now(), reply: reply}
	}
}

func (g *gateway) remove(ctx context.Context, workers []worker) *change {
	t := workers[0].target()
	g.Log.Info("removing a worker", "url", t.URL, "role", string(t.Role), "boots", t.Boots.String())
	c := &change{what: "removing " + t.URL}
	for _, w := range workers {
		key := w.ID
		if g.vllm {
			key = w.URL
		}
		c.record(g.api.remove(ctx, key))
	}
	return c
}

func (c *change) record(job string, err error) {
	c.since = time.Now()
	if err != nil {
		c.err = err
	} else if job != "" {
		c.jobs = append(c.jobs, job)
	}
}

// warningFor says why the router will not handle t as the user may expect, or returns nil.
func (g *gateway) warningFor(t Target, present []worker) error {
	switch {
	case slices.ContainsFunc(present, func(w worker) bool { return !g.owns(w) }):
		return fmt.Errorf("the router has %s from someone else, so it will not follow restarts or drains: remove it there", t.URL)
	case t.Connector != engine.Mooncake || t.Role != engine.Prefill:
		return nil
	case g.vllm:
		return fmt.Errorf("vllm-router gives decoders no Mooncake parameters for a worker added while it runs, so they will not use the KV of %s: use SMG", t.URL)
	case t.EngineID == "":
		return fmt.Errorf("%s has no single engine id, and SMG needs one to point decoders at its KV", t.URL)
	default:
		return nil
	}
}
