package client

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// importEntries keeps one request of an import quick. A history has at most about
	// 128 KiB, so it also keeps the request within the server's default limit.
	importEntries = 100
	exportTimeout = 5 * time.Minute
)

// Export returns the drains, cordons, evictions and history of one namespace or,
// if that is empty, of all that the token covers. It needs an admin token.
func (c *Client) Export(ctx context.Context, namespace string) (*engine.Export, Freshness, error) {
	req := c.read("/v1/export", nonEmpty("namespace", namespace))
	req.timeout, req.hedgeAfter = max(req.timeout, exportTimeout), 0
	return decode[engine.Export](c.do(ctx, req))
}

// Import adds what an export has and the registry lacks, in whatever namespaces it names. It
// ends no live boot and brings none back. The registry checks all of x before anything is written;
// with dryRun that is all. After a failure midway it is safe to repeat.
func (c *Client) Import(ctx context.Context, x *engine.Export, dryRun bool) (*engine.Imported, error) {
	// Cordons go first, so that their engines are never routed to meanwhile.
	var parts []engine.Export
	for cordons := range slices.Chunk(x.Cordons, importEntries) {
		parts = append(parts, engine.Export{Format: x.Format, Cordons: cordons})
	}
	for engines := range slices.Chunk(x.Engines, importEntries) {
		parts = append(parts, engine.Export{Format: x.Format, Engines: engines})
	}
	if len(parts) == 0 {
		parts = []engine.Export{*x}
	}
	checked, err := c.importParts(ctx, parts, true)
	if err != nil || dryRun {
		return checked, err
	}
	return c.importParts(ctx, parts, false)
}

func (c *Client) importParts(ctx context.Context, parts []engine.Export, dryRun bool) (*engine.Imported, error) {
	total := new(engine.Imported)
	for _, part := range parts {
		req := c.write(http.MethodPost, "/v1/import", part)
		req.query = nonEmpty("dry_run", strconv.FormatBool(dryRun))
		result, err := decodeValue[engine.Imported](c.do(ctx, req))
		if err != nil {
			return nil, err
		}
		total.Changed, total.Unchanged = total.Changed+result.Changed, total.Unchanged+result.Unchanged
		total.Notes = append(total.Notes, result.Notes...)
	}
	return total, nil
}
