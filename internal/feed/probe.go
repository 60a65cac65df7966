package feed

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/probe"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	// ProbeTimeout allows for a /health that generates a token.
	ProbeTimeout = 5 * time.Second
	// failuresToRemove keeps one slow or bad answer from being taken for a death.
	failuresToRemove = 3
	// refusedPause hurries the next probe of a closed port, as requests fail there meanwhile.
	refusedPause  = 100 * time.Millisecond
	maxProbes     = 64
	maxProbeBytes = 1 << 16
)

// ProbeOptions say how a feed asks a worker whether it is alive.
type ProbeOptions struct {
	// Path follows the worker's URL. Empty picks one by the connector.
	Path string
	// APIKey is sent as a bearer token.
	APIKey string
	// Interval is the pause between two probes of one worker.
	Interval time.Duration
}

// CheckHealthPath refuses a path that could send a probe anywhere but to the worker.
func CheckHealthPath(path string) error {
	_, err := url.ParseRequestURI(path)
	if path != "" && (err != nil || !strings.HasPrefix(path, "/") || strings.HasPrefix(path, "//")) {
		return fmt.Errorf("the health path is %q: want one such as /health", path)
	}
	return nil
}

// Probe is what the probes of one boot have shown so far.
type Probe struct {
	BootID       string
	EverAnswered bool
	// Failures counts the latest probes that failed in a row, and Err is why the last one did.
	Failures int
	Err      error
}

// Answering reports whether the last probe succeeded.
func (p Probe) Answering() bool { return p.EverAnswered && p.Failures == 0 }

// Failed reports whether enough probes have failed to take the worker for dead.
func (p Probe) Failed() bool { return p.Failures >= failuresToRemove }

// Refused reports whether the last probe found the port closed.
func (p Probe) Refused() bool { return errors.Is(p.Err, syscall.ECONNREFUSED) }

// With returns the result after one more probe, which ended with err.
func (p Probe) With(err error) Probe {
	if err == nil {
		return Probe{BootID: p.BootID, EverAnswered: true}
	}
	p.Failures, p.Err = p.Failures+1, err
	return p
}

// prober probes workers in the background, at most maxProbes at a time.
type prober struct {
	ProbeOptions
	client  *http.Client
	slots   chan struct{}
	running sync.WaitGroup
	// wake is called when a worker starts to answer, or has failed.
	wake func()
	// followed is by Worker.Key.
	followed map[string]*followed
}

type followed struct {
	stop   context.CancelFunc
	result atomic.Pointer[Probe]
}

func newProber(o ProbeOptions, wake func()) *prober {
	return &prober{ProbeOptions: o, wake: wake, slots: make(chan struct{}, maxProbes), client: probe.NewClient(ProbeTimeout)}
}

// follow probes these workers and no others, until the next call or the end of ctx.
func (p *prober) follow(ctx context.Context, workers []Worker) {
	next := map[string]*followed{}
	for _, w := range workers {
		key := w.Key()
		if f := p.followed[key]; f != nil && f.result.Load().BootID == w.Boots.firstID() {
			next[key] = f
			delete(p.followed, key)
			continue
		}
		ctx, stop := context.WithCancel(ctx)
		f := &followed{stop: stop}
		f.result.Store(&Probe{BootID: w.Boots.firstID()})
		next[key] = f
		p.running.Go(func() { p.run(ctx, w, f) })
	}
	for _, f := range p.followed {
		f.stop()
	}
	p.followed = next
}

func (p *prober) results() map[string]Probe {
	results := make(map[string]Probe, len(p.followed))
	for key, f := range p.followed {
		results[key] = *f.result.Load()
	}
	return results
}

func (p *prober) run(ctx context.Context, w Worker, f *followed) {
	for paths := p.pathsFor(w.Connector); ; {
		status, err := p.get(ctx, w.URL+paths[0])
		if status == http.StatusNotFound && len(paths) > 1 {
			paths = paths[1:]
			continue
		}
		before := *f.result.Load()
		result, pause := before.With(err), p.Interval
		f.result.Store(&result)
		if result.Failures == failuresToRemove || result.Answering() && !before.Answering() {
			p.wake()
		}
		if result.Refused() && !result.Failed() {
			pause = min(pause, refusedPause)
		}
		if !retry.Sleep(ctx, pause) {
			return
		}
	}
}

// pathsFor returns the paths to try, of which the first that exists is used. SGLang's /health
// generates a token, and only its later versions have /ready. A worker that was recalled from
// a router may have no connector.
func (p *prober) pathsFor(connector engine.Connector) []string {
	switch {
	case p.Path != "":
		return []string{p.Path}
	case connector == engine.SGLang || connector == "":
		return []string{"/ready", "/health"}
	default:
		return []string{"/health"}
	}
}

func (p *prober) get(ctx context.Context, url string) (status int, err error) {
	select {
	case p.slots <- struct{}{}:
		defer func() { <-p.slots }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, err
	}
	if p.APIKey != "" {
		req.Header.Set("Authorization", "Bearer "+p.APIKey)
	}
	resp, err := p.client.Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	_, _ = io.Copy(io.Discard, io.LimitReader(resp.Body, maxProbeBytes)) // The status is the answer.
	if resp.StatusCode/100 != 2 {
		err = fmt.Errorf("%s answered %d", req.URL.Redacted(), resp.StatusCode)
	}
	return resp.StatusCode, err
}
