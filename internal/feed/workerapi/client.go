package workerapi

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	routerTimeout, askTimeout = 10 * time.Second, 2 * time.Second
	// retryPause keeps a change that the router refuses from being sent at every step.
	retryPause = 2 * time.Second
	// firstPollAfter keeps the polls of many jobs out of a switch of pools, which the list alone shows.
	firstPollAfter = 50 * time.Millisecond
	awaitInterval  = 5 * time.Millisecond
	// maxPosts bounds the additions that wait for the router's reply.
	maxPosts = 32
)

// Options configure a router that is fed over HTTP.
type Options struct {
	URL   string
	Owner feed.Owner
	// APIKey is for the router's /workers routes, and WorkerAPIKey is what the router shows the engines.
	APIKey, WorkerAPIKey string
	OnFailedCall         func(method string)
}

// Client has what the routers' packages share. It is not safe for concurrent use.
type Client struct {
	Options
	// RemovesByURL is for a router that has no ids.
	RemovesByURL bool
	// Entries is the last list, by feed.Worker.Key.
	Entries map[string][]Entry

	router Server
	// changes has those in progress, and those that have just failed, by key.
	changes map[string]*change
	posts   errgroup.Group
}

type action string

const (
	adding      action = "adding"
	removing    action = "removing"
	relabelling action = "relabelling"
)

type change struct {
	action action
	worker feed.Worker
	jobs   []string
	since  time.Time
	err    error
	// reply is set until the router has answered an addition.
	reply chan jobReply
	// expectedUntil is set for an addition whose job cannot be polled.
	expectedUntil time.Time
}

type jobReply struct {
	job string
	err error
}

// New checks the router's URL.
func New(o Options) (*Client, error) {
	clean, err := CleanURL(o.URL)
	if err != nil {
		return nil, err
	}
	o.URL = clean
	// No proxy from the environment, as for the registry.
	client := &http.Client{Timeout: routerTimeout, Transport: &http.Transport{IdleConnTimeout: time.Minute}}
	c := &Client{Options: o, router: Server{client, o.URL, o.APIKey}, changes: map[string]*change{}}
	c.posts.SetLimit(maxPosts)
	return c, nil
}

// CleanURL checks a router's URL as a user typed it, and returns it without a final slash.
func CleanURL(typed string) (string, error) {
	u, err := url.Parse(strings.TrimSpace(typed))
	switch {
	case err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" || u.RawQuery != "" || u.Fragment != "":
		return "", fmt.Errorf("the router's URL is %q: want one such as http://127.0.0.1:30000", typed)
	case u.User != nil:
		return "", fmt.Errorf("the router's URL is %q: give the credentials as its API key", u.Redacted())
	}
	return strings.TrimRight(u.String(), "/"), nil
}

// Close waits for the additions that have had no reply, which end with their ctx.
func (c *Client) Close() {
	_ = c.posts.Wait()
	c.router.Client.CloseIdleConnections()
}

// Workers reads the router, and adds the changes in progress.
func (c *Client) Workers(ctx context.Context) (workers []feed.Listed, err error) {
	// Jobs are polled before the list is read, so that it shows the effect of those that are over.
	c.pollJobs(ctx)
	entries, err := c.list(ctx)
	if err != nil {
		return nil, err
	}
	c.Entries = map[string][]Entry{}
	for _, e := range entries {
		w := e.Listed()
		key := w.Key()
		c.Entries[key] = append(c.Entries[key], e)
		switch ch := c.changes[key]; {
		case ch == nil || w.Phase == feed.Retired:
		case ch.action == removing:
			w.Phase = feed.Leaving
		case ch.action == adding && e.Healthy && w.Role == ch.worker.Role:
			delete(c.changes, key) // The job's status lags by up to two seconds.
		}
		workers = append(workers, w)
	}
	for _, key := range slices.Sorted(maps.Keys(c.changes)) {
		ch := c.changes[key]
		w := feed.Listed{Worker: ch.worker, Owner: c.Owner, Phase: feed.Arriving}
		switch {
		case ch.action == removing && len(c.Entries[key]) > 0:
			continue
		case ch.action == removing || ch.err != nil:
			w.Phase = feed.Retired
		case time.Since(ch.since) > feed.StuckAfter:
			w.Phase = feed.Stuck
		}
		workers = append(workers, w)
	}
	return workers, nil
}

func (c *Client) pollJobs(ctx context.Context) {
	for key, ch := range c.changes {
		select {
		case r := <-ch.reply:
			ch.reply = nil
			ch.record(r.job, r.err)
		default:
		}
		if time.Since(ch.since) >= firstPollAfter {
			ch.jobs = slices.DeleteFunc(ch.jobs, func(job string) bool {
				running, err := c.running(ctx, job)
				if err != nil {
					ch.record("", err)
				}
				return !running
			})
		}
		over := ch.reply == nil && len(ch.jobs) == 0 && time.Now().After(ch.expectedUntil)
		if over && (ch.err == nil || time.Since(ch.since) > retryPause) {
			delete(c.changes, key)
		}
	}
}

func (ch *change) record(job string, err error) {
	if err != nil {
		ch.err, ch.since = err, time.Now()
	} else if job != "" {
		ch.jobs = append(ch.jobs, job)
	}
}

func (c *Client) begin(a action, w feed.Worker) *change {
	ch := &change{action: a, worker: w, since: time.Now()}
	c.changes[w.Key()] = ch
	return ch
}

// Add runs post in the background: vllm-router first asks the engine for its model, and an
// engine that hangs must not hold up the removal of a dead one. With too many under way, it does nothing.
func (c *Client) Add(w feed.Worker, post func() (job string, err error)) {
	reply := make(chan jobReply, 1)
	if c.posts.TryGo(func() error {
		job, err := post()
		reply <- jobReply{job, err}
		return nil
	}) {
		c.begin(adding, w).reply = reply
	}
}

// Expect lists the worker as arriving, for an addition whose job cannot be polled.
func (c *Client) Expect(w feed.Worker, until time.Time) { c.begin(adding, w).expectedUntil = until }

// Remove asks for the removal of each worker that is not already leaving. It leaves the first prefill and decode until last.
func (c *Client) Remove(ctx context.Context, workers ...feed.Worker) {
	for _, w := range slices.Backward(feed.AlternateRoles(workers)) {
		if !c.Leaving(w) {
			c.each(removing, w, func(e Entry) (string, error) { return c.delete(ctx, e) })
		}
	}
}

// Leaving reports whether the worker's removal has been asked for.
func (c *Client) Leaving(w feed.Worker) bool {
	ch := c.changes[w.Key()]
	return ch != nil && ch.action == removing
}

// Failed reports whether the last change of the worker's endpoint has just failed.
func (c *Client) Failed(w feed.Worker) bool {
	ch := c.changes[w.Key()]
	return ch != nil && ch.err != nil
}

// Relabel changes a worker's pool in place, so that it goes on serving. Only SMG can.
func (c *Client) Relabel(ctx context.Context, w feed.Worker) {
	c.each(relabelling, w, func(e Entry) (string, error) { return c.patch(ctx, e, w.Pool) })
}

func (c *Client) each(a action, w feed.Worker, call func(Entry) (job string, err error)) {
	ch := c.begin(a, w)
	for _, e := range c.Entries[w.Key()] {
		ch.record(call(e))
	}
}

// Await reads the router until every worker meets the condition. It gives up when a change of one fails, or after the timeout.
func (c *Client) Await(ctx context.Context, timeout time.Duration, workers []feed.Worker, done func([]Entry) bool) bool {
	for deadline := time.Now().Add(timeout); len(workers) > 0; {
		_, err := c.Workers(ctx)
		workers = slices.DeleteFunc(slices.Clone(workers), func(w feed.Worker) bool { return err == nil && done(c.Entries[w.Key()]) })
		failed := slices.ContainsFunc(workers, c.Failed)
		if len(workers) > 0 && (failed || time.Now().After(deadline) || !retry.Sleep(ctx, awaitInterval)) {
			return false
		}
	}
	return true
}

// Routed is a condition for Await.
func Routed(entries []Entry) bool { return len(entries) > 0 && entries[0].Healthy }

// Gone is a condition for Await.
func Gone(entries []Entry) bool {
	return !slices.ContainsFunc(entries, func(e Entry) bool { return e.Status != statusDraining })
}

// FirstPair returns the first worker of each role, and the others.
func FirstPair(workers []feed.Worker) (pair, rest []feed.Worker) {
	for _, w := range workers {
		if slices.ContainsFunc(pair, func(first feed.Worker) bool { return first.Role == w.Role }) {
			rest = append(rest, w)
		} else {
			pair = append(pair, w)
		}
	}
	return pair, rest
}

// Removed returns the workers of the removals.
func Removed(changes feed.Changes) (workers []feed.Worker) {
	for _, r := range changes.Remove {
		workers = append(workers, r.Worker)
	}
	return workers
}

// Problems names the changes that have failed or hang, and the regular workers among kept that share a model with a pair.
func (c *Client) Problems(kept []feed.Worker) (problems []error) {
	for _, ch := range c.changes {
		if ch.err != nil {
			problems = append(problems, fmt.Errorf("%s %s: %w", ch.action, ch.worker.URL, ch.err))
		} else if time.Since(ch.since) > feed.StuckAfter {
			const format = "%s %s: the router is not done after %v; can it reach the engine?"
			problems = append(problems, fmt.Errorf(format, ch.action, ch.worker.URL, feed.StuckAfter))
		}
	}
	paired := map[string]bool{}
	for _, entries := range c.Entries {
		paired[entries[0].Model] = paired[entries[0].Model] || entries[0].Type != workerTypes[engine.Both]
	}
	for _, w := range c.Regulars(kept) {
		if paired[c.Entries[w.Key()][0].Model] {
			const format = "%s has the role both, so it is a regular worker, and the router will not pair it with its model's others"
			problems = append(problems, fmt.Errorf(format, w.URL))
		}
	}
	return problems
}

// Regulars returns the workers of role both that the router has.
func (c *Client) Regulars(workers []feed.Worker) []feed.Worker {
	return slices.DeleteFunc(slices.Clone(workers), func(w feed.Worker) bool {
		return w.Role != engine.Both || !Routed(c.Entries[w.Key()])
	})
}
