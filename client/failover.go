package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/engine"
)

// readHedgeDelay is how long a read waits for one server before it also asks the next.
const readHedgeDelay = 2 * time.Second

// longestRetryAfter keeps a proxy's mistake from holding an engine out of routing for long.
const longestRetryAfter = 15 * time.Second

// Freshness says how far a reply, or a refusal, can be trusted.
type Freshness struct {
	// Stale means that no replica could reach etcd, and one answered from memory
	// that is Age old.
	Stale bool
	Age   time.Duration
	// Settled is false while live engines may look absent, incomplete or expired.
	Settled bool
}

type request struct {
	method, path string
	query        url.Values
	body         []byte
	// timeout bounds each attempt.
	timeout time.Duration
	// hedgeAfter, if set, is how long an attempt runs alone before the next server
	// is asked as well. Requests whose order matters leave it zero.
	hedgeAfter time.Duration
	// wait is how long the server may hold the request. The timeout comes on top.
	wait time.Duration
	// err is a fault in the arguments, found while building the request.
	err error
}

type reply struct {
	Freshness
	server     string
	body       []byte
	retryAfter time.Duration
	err        error
}

// minLongPoll tells a long poll that a proxy or a shutdown has cut from a server that is down.
const minLongPoll = time.Second

// do returns the best answer of any server. A wait that was cut short goes on for the rest of its time.
func (c *Client) do(ctx context.Context, req request) reply {
	if req.err != nil {
		return reply{err: req.err}
	}
	for {
		began := time.Now()
		r := c.failOver(ctx, req)
		lasted := time.Since(began)
		if engine.CodeOf(r.err) != engine.CodeUnavailable || lasted < minLongPoll || lasted >= req.wait {
			return r
		}
		req.wait -= lasted.Truncate(time.Millisecond)
		req.query.Set("wait", req.wait.String())
	}
}

// failOver starts at the server that answered last, and goes on until one gives
// an answer that is not stale, unavailable or rate limited.
func (c *Client) failOver(ctx context.Context, req request) reply {
	servers := c.serversFrom(*c.preferred.Load())
	replies := make(chan reply, len(servers))
	var attempts sync.WaitGroup
	defer attempts.Wait()
	attemptCtx, cancel := context.WithCancel(ctx)
	defer cancel()

	var failed []reply
	for started := 0; len(failed) < len(servers); {
		var hedge <-chan time.Time
		if started < len(servers) {
			server := servers[started]
			attempts.Go(func() { replies <- c.attempt(attemptCtx, server, req) })
			started++
			if req.hedgeAfter > 0 {
				hedge = time.After(req.hedgeAfter)
			}
		}
		select {
		case <-ctx.Done():
			return reply{err: ctx.Err()}
		case <-hedge:
		case r := <-replies:
			if !r.Stale && !shouldFailOver(r.err) {
				c.preferred.Store(&r.server)
				return r
			}
			failed = append(failed, r)
		}
	}
	if ctx.Err() != nil {
		return reply{err: ctx.Err()}
	}
	return bestFallback(failed)
}

// serversFrom returns every server, starting at first if that is still listed.
func (c *Client) serversFrom(first string) []string {
	servers := c.servers()
	if i := slices.Index(servers, first); i > 0 {
		return slices.Concat(servers[i:], servers[:i])
	}
	return servers
}

// serverAfter returns the next server, or the same one if there is no other.
func (c *Client) serverAfter(server string) string {
	for _, next := range c.serversFrom(server) {
		if next != server {
			return next
		}
	}
	return server
}

// shouldFailOver reports whether another server, or a later try, may answer where this one did not.
func shouldFailOver(err error) bool {
	code := engine.CodeOf(err)
	return code == engine.CodeUnavailable || code == engine.CodeRateLimited
}

// bestFallback prefers the youngest stale answer, then a rate limit, and
// otherwise says what went wrong on each server.
func bestFallback(replies []reply) reply {
	var best *reply
	var details []string
	var causes []error
	var retryAfter time.Duration
	for i, r := range replies {
		if e, ok := errors.AsType[*engine.Error](r.err); ok && e.Code == engine.CodeUnavailable {
			details, causes = append(details, e.Detail), append(causes, e.Cause)
			retryAfter = max(retryAfter, r.retryAfter)
		} else if best == nil || r.Stale && (!best.Stale || r.Age < best.Age) {
			best = &replies[i]
		}
	}
	if best != nil {
		return *best
	}
	err := &engine.Error{Code: engine.CodeUnavailable, Detail: strings.Join(details, "; ")}
	if !slices.Contains(causes, nil) {
		err.Cause = errors.Join(causes...)
	}
	return reply{retryAfter: retryAfter, err: err}
}

func (c *Client) attempt(ctx context.Context, server string, req request) reply {
	ctx, cancel := context.WithTimeoutCause(ctx, req.timeout+req.wait, timeoutError(req.timeout+req.wait))
	defer cancel()
	resp, err := c.send(ctx, server, req)
	if err != nil {
		return reply{server: server, err: err}
	}
	defer resp.Body.Close()
	return c.readReply(ctx, server, resp)
}

func (c *Client) send(ctx context.Context, server string, req request) (*http.Response, error) {
	target := server + req.path
	if len(req.query) > 0 {
		target += "?" + req.query.Encode()
	}
	r, err := http.NewRequestWithContext(ctx, req.method, target, bytes.NewReader(req.body))
	if err != nil {
		return nil, c.unreachable(ctx, server, err)
	}
	// Every route is idempotent. An empty key sends nothing, and lets net/http
	// retry on a connection that the server closed while it was idle.
	r.Header["Idempotency-Key"] = nil
	if req.body != nil {
		r.Header.Set("Content-Type", "application/json")
	}
	if token := c.token(); token != "" {
		r.Header.Set("Authorization", "Bearer "+token)
	}
	resp, err := c.http.Do(r)
	if err != nil {
		return nil, c.unreachable(ctx, server, err)
	}
	return resp, nil
}

func (c *Client) readReply(ctx context.Context, server string, resp *http.Response) reply {
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		return reply{server: server, err: c.unreachable(ctx, server, err)}
	}
	r := reply{server: server, body: body}
	r.Age, r.Stale = seconds(resp.Header.Get(engine.HeaderStale))
	r.Settled = !r.Stale && resp.Header.Get(engine.HeaderSettled) != "false"
	r.retryAfter, _ = seconds(resp.Header.Get("Retry-After"))
	r.retryAfter = min(r.retryAfter, longestRetryAfter)
	switch {
	case resp.StatusCode == http.StatusNoContent:
	case resp.StatusCode == http.StatusOK && strings.Contains(resp.Header.Get("Content-Type"), "json"):
	default:
		r.err = refusal(server, resp, body)
	}
	return r
}

func seconds(header string) (d time.Duration, given bool) {
	s, _ := strconv.ParseFloat(header, 64)
	return time.Duration(s * float64(time.Second)), header != ""
}

var errNotARegistry = errors.New("the server is not a registry")

// refusal reads a problem document. Anything else comes from a proxy or another
// program, whose 404 must not be mistaken for an unknown engine.
func refusal(server string, resp *http.Response, body []byte) *engine.Error {
	var e engine.Error
	isProblem := strings.HasPrefix(resp.Header.Get("Content-Type"), "application/problem+json")
	if isProblem && json.Unmarshal(body, &e) == nil && e.Code != "" {
		if resp.StatusCode >= http.StatusInternalServerError && e.Code != engine.CodeStoreFull {
			e.Code, e.Detail = engine.CodeUnavailable, server+": "+e.Detail
		}
		return &e
	}
	code := map[int]engine.Code{
		http.StatusUnauthorized:          engine.CodeUnauthenticated,
		http.StatusForbidden:             engine.CodeForbidden,
		http.StatusRequestEntityTooLarge: engine.CodeTooLarge,
		http.StatusTooManyRequests:       engine.CodeRateLimited,
	}[resp.StatusCode]
	detail := fmt.Sprintf("%s answered %s, and not as a registry does: %.100q", server, resp.Status, bytes.TrimSpace(body))
	cause := errNotARegistry
	if resp.StatusCode == http.StatusBadRequest && resp.TLS == nil { // How a TLS server answers plain HTTP.
		cause = http.ErrSchemeMismatch
	}
	return &engine.Error{Code: cmp.Or(code, engine.CodeUnavailable), Detail: detail, Cause: cause}
}

type timeoutError time.Duration

func (t timeoutError) Error() string {
	return fmt.Sprintf("no answer for %v", time.Duration(t).Round(time.Millisecond))
}

func (c *Client) unreachable(ctx context.Context, server string, err error) *engine.Error {
	if e, ok := errors.AsType[*url.Error](err); ok {
		err = e.Err // The URL may hold a lease, which is a secret.
	}
	if timeout, ok := errors.AsType[timeoutError](context.Cause(ctx)); ok {
		err = timeout
		c.http.CloseIdleConnections() // They would probably hang too.
	}
	if _, ok := errors.AsType[unlistedError](context.Cause(ctx)); ok {
		err = unlistedError{}
	}
	return &engine.Error{Code: engine.CodeUnavailable, Detail: fmt.Sprintf("%s: %v", server, err), Cause: err}
}

// jitter shortens d by up to a quarter, so that a fleet does not act in step.
func jitter(d time.Duration) time.Duration { return d - rand.N(d/4+1) }

// backoff is the pause after the given number of failures in a row.
func backoff(failures int, ceiling time.Duration) time.Duration {
	return jitter(min(50*time.Millisecond<<min(failures, 10), ceiling))
}
