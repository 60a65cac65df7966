package client

import (
	"context"
	"errors"
	"io"
	"iter"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// Watch yields the events of one connection, starting with a snapshot. It always
// ends with an error: ctx's, a refusal, or engine.CodeUnavailable when the stream
// broke or went silent, or its server left the ServerFile.
// A Table reconnects and keeps the state for you.
func (c *Client) Watch(ctx context.Context, f Filter) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		for event, err := range c.watch(ctx, watchQuery{filter: f}, *c.preferred.Load()) {
			if !yield(event.Event, err) {
				return
			}
		}
	}
}

// watchQuery says what one connection follows.
type watchQuery struct {
	filter       Filter
	subscription *engine.Subscription
	lean         bool
}

func (c *Client) watchRequest(q watchQuery) request {
	req := request{method: http.MethodGet, path: c.path("/watch")}
	if q.subscription != nil {
		req = c.write(http.MethodPost, req.path, q.subscription)
	}
	req.query = addNonEmpty(q.filter.values(), "lean", strconv.FormatBool(q.lean))
	return req
}

type servedEvent struct {
	Event
	server string
}

// watch streams from the first server that gives an event, trying each once.
func (c *Client) watch(ctx context.Context, q watchQuery, first string) iter.Seq2[servedEvent, error] {
	return func(yield func(servedEvent, error) bool) {
		var failed []reply
		for _, server := range c.serversFrom(first) {
			var gotEvent bool
			handle := func(e Event) bool {
				gotEvent = true
				return yield(servedEvent{e, server}, nil)
			}
			err := c.stream(ctx, server, q, handle)
			if err == nil {
				return
			}
			if ctx.Err() != nil {
				err = ctx.Err()
			}
			if gotEvent || !shouldFailOver(err) {
				yield(servedEvent{server: server}, err)
				return
			}
			failed = append(failed, reply{err: err})
		}
		yield(servedEvent{server: first}, bestFallback(failed).err)
	}
}

// stream returns nil only when handle asked it to stop.
func (c *Client) stream(ctx context.Context, server string, q watchQuery, handle func(Event) bool) error {
	var checking sync.WaitGroup
	defer checking.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	checking.Go(func() {
		for retry.Sleep(ctx, pollInterval) {
			c.token() // A watch makes no requests, so a broken token file would go unreported until it is needed.
			if !slices.Contains(c.servers(), server) {
				cancel(unlistedError{})
			}
		}
	})
	openTimeout := c.timeout
	if len(c.servers()) > 1 {
		openTimeout = min(openTimeout, 2*readHedgeDelay)
	}
	opening := time.AfterFunc(openTimeout, func() { cancel(timeoutError(openTimeout)) })
	defer opening.Stop()
	resp, err := c.send(ctx, server, c.watchRequest(q))
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK || !strings.HasPrefix(resp.Header.Get("Content-Type"), "text/event-stream") {
		body, _ := io.ReadAll(io.LimitReader(resp.Body, 1<<20))
		return refusal(server, resp, body)
	}
	opening.Stop()

	events := newEventReader(&silenceTimeoutReader{resp.Body, c.silence, cancel}, maxEventBytes)
	for {
		event, err := events.next()
		if errors.Is(err, io.EOF) {
			err = errors.New("the server ended the watch")
		}
		if err != nil {
			return c.unreachable(ctx, server, err)
		}
		if !handle(event) {
			return nil
		}
	}
}

// unlistedError ends a watch on a server that has left the server file.
type unlistedError struct{}

func (unlistedError) Error() string { return "it is no longer in the server file" }

// silenceTimeoutReader cancels a stream that stays silent. Only the time spent in Read
// counts, so that a slow callback is not taken for a dead server.
type silenceTimeoutReader struct {
	io.Reader
	silence time.Duration
	cancel  context.CancelCauseFunc
}

func (g *silenceTimeoutReader) Read(p []byte) (int, error) {
	defer time.AfterFunc(g.silence, func() { g.cancel(timeoutError(g.silence)) }).Stop()
	return g.Reader.Read(p)
}

// probeOtherServers finds a server, other than the current one, that is settled.
func (c *Client) probeOtherServers(ctx context.Context, current string) (string, bool) {
	req := c.Cached().read(c.path("/engines"), ListQuery{EngineID: "-"}.values())
	req.timeout = readHedgeDelay
	for _, server := range c.servers() {
		if server == current {
			continue
		}
		if list, _, err := decode[engine.List](c.attempt(ctx, server, req)); err == nil && list.Settled {
			return server, true
		}
	}
	return "", false
}
