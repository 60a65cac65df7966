package routers

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	// probeTimeout allows for a /health that generates a token. Connecting takes no such work.
	probeTimeout, probeDialTimeout = 5 * time.Second, 2 * time.Second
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

// prober runs probes in the background, at most maxProbes at a time.
type prober struct {
	ProbeOptions
	client  *http.Client
	slots   chan struct{}
	running sync.WaitGroup
	// wake is called when a worker has failed.
	wake func()
}

func newProber(o ProbeOptions, wake func()) *prober {
	return &prober{ProbeOptions: o, wake: wake, slots: make(chan struct{}, maxProbes), client: &http.Client{
		Timeout: probeTimeout,
		// No proxy, and a new connection each time, so that a closed port is seen as one.
		Transport:     &http.Transport{DialContext: (&net.Dialer{Timeout: probeDialTimeout}).DialContext, DisableKeepAlives: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// probe follows one worker until it is stopped.
type probe struct {
	stop context.CancelFunc

	mu     sync.Mutex
	result probeResult
}

type probeResult struct {
	everAnswered bool
	// failures counts the latest probes that failed in a row, and err is why the last one did.
	failures int
	err      error
}

func (r probeResult) answering() bool { return r.everAnswered && r.failures == 0 }
func (r probeResult) failed() bool    { return r.failures >= failuresToRemove }
func (r probeResult) refused() bool   { return errors.Is(r.err, syscall.ECONNREFUSED) }

func (p *probe) latest() probeResult {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.result
}

func (p *probe) record(err error) probeResult {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil {
		p.result = probeResult{everAnswered: true}
	} else {
		p.result.failures++
		p.result.err = err
	}
	return p.result
}

func (p *prober) start(ctx context.Context, t Target) *probe {
	ctx, stop := context.WithCancel(ctx)
	started, paths := &probe{stop: stop}, p.pathsFor(t.Connector)
	p.running.Go(func() {
		for {
			status, err := p.get(ctx, t.URL+paths[0])
			if status == http.StatusNotFound && len(paths) > 1 {
				paths = paths[1:]
				continue
			}
			result, pause := started.record(err), p.Interval
			if result.failures == failuresToRemove {
				p.wake()
			}
			if result.refused() && !result.failed() {
				pause = min(pause, refusedPause)
			}
			if !retry.Sleep(ctx, pause) {
				return
			}
		}
	})
	return started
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
