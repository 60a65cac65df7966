package client

import (
	"context"
	"strconv"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// Findings returns what is wrong in the namespace now.
func (c *Client) Findings(ctx context.Context) (*engine.Findings, Freshness, error) {
	return decode[engine.Findings](c.do(ctx, c.read(c.path("/findings"), nil)))
}

// FleetEventQuery selects stored events. Zero fields select all.
type FleetEventQuery struct {
	// Since is inclusive, and Until is not.
	Since, Until time.Time
	Engine, Host string
	Kinds        []engine.FleetEventKind
	NewestFirst  bool
	// Cursor is that of the page before.
	Cursor string
	// Limit is at most 1,000, which is the default.
	Limit int
}

// FleetEvents returns one page of what has happened in the namespace.
func (c *Client) FleetEvents(ctx context.Context, q FleetEventQuery) (*engine.FleetEvents, Freshness, error) {
	v := nonEmpty("engine", q.Engine, "host", q.Host, "cursor", q.Cursor)
	for name, t := range map[string]time.Time{"since": q.Since, "until": q.Until} {
		if !t.IsZero() {
			v.Set(name, t.UTC().Format(time.RFC3339Nano))
		}
	}
	for _, kind := range q.Kinds {
		v.Add("kind", string(kind))
	}
	if q.NewestFirst {
		v.Set("order", "newest")
	}
	if q.Limit != 0 {
		v.Set("limit", strconv.Itoa(q.Limit))
	}
	return decode[engine.FleetEvents](c.do(ctx, c.read(c.path("/events"), v)))
}

// Resolve finds the namespace's engines that a piece of a log line stands for:
// a name, an engine id, a boot id, a host, a host:port or a URL.
func (c *Client) Resolve(ctx context.Context, text string) (*engine.Matches, Freshness, error) {
	return decode[engine.Matches](c.do(ctx, c.read("/v1/resolve", nonEmpty("q", text, "namespace", c.namespace))))
}
