package client

import (
	"context"
	"net/http"
	"strconv"
	"sync"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/kvregistry/kvregistry/engine"
)

// LookupMany is Lookup for up to engine.MaxLookups engines, in one exchange. Each result has the workers or a refusal.
// lean is that of a LookupQuery.
func (c *Client) LookupMany(ctx context.Context, wanted []engine.LookupRequest, lean bool) ([]engine.LookupResult, Freshness, error) {
	results, freshness, err := decode[engine.LookupResults](c.do(ctx, c.lookups(wanted, lean)))
	if err != nil {
		return nil, freshness, err
	}
	return results.Lookups, freshness, nil
}

func (c *Client) lookups(wanted []engine.LookupRequest, lean bool) request {
	req := c.read(c.path("/lookups"), nonEmpty("lean", strconv.FormatBool(lean)))
	post := c.write(http.MethodPost, req.path, engine.LookupRequests{Lookups: wanted})
	req.method, req.body, req.err = post.method, post.body, post.err
	return req
}

// batchesAtOnce lets a lone lookup go at once, even beside a slow one.
const batchesAtOnce = 2

// batcher joins the lean lookups that a peer cache makes while others are under way.
type batcher struct {
	client *Client

	mu      sync.Mutex
	sending int
	waiting []*batched
}

type batched struct {
	request engine.LookupRequest
	// turn delivers a batch to send, of which this is the first, or is closed once answer is set.
	turn   chan []*batched
	answer *reply
}

// lookup answers as Client.do does for the query's own request.
func (b *batcher) lookup(ctx context.Context, q LookupQuery) reply {
	alone := func() reply { return b.client.do(ctx, b.client.lookup(q)) }
	// Only what the table shows is pinned, so a batch has no name that the server could refuse it for.
	if !q.Lean || q.Version == "" || q.Wait != 0 || q.PP.given || q.TP.given || q.PCP.given || q.DP.rank < 0 {
		return alone()
	}
	own := &batched{request: engine.LookupRequest{Name: q.Name, BootID: q.BootID, Version: q.Version}, turn: make(chan []*batched, 1)}
	if q.DP.given {
		own.request.DP = &q.DP.rank
	}
	b.change(func() { b.waiting = append(b.waiting, own) })
	batch, leads := <-own.turn
	if leads {
		defer b.change(func() { b.sending-- })
		b.send(ctx, batch)
	}
	if own.answer == nil { // Its own request gets the refusal, or another replica's answer.
		return alone()
	}
	return *own.answer
}

// change then gives the waiting lookups to their first, if they may go.
func (b *batcher) change(edit func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	edit()
	if n := min(len(b.waiting), engine.MaxLookups); n > 0 && b.sending < batchesAtOnce {
		b.sending++
		b.waiting[0].turn <- b.waiting[:n:n]
		b.waiting = b.waiting[n:]
	}
}

func (b *batcher) send(ctx context.Context, batch []*batched) {
	if len(batch) == 1 {
		return
	}
	wanted := make([]engine.LookupRequest, len(batch))
	for i, each := range batch {
		wanted[i] = each.request
	}
	r := b.client.do(ctx, b.client.lookups(wanted, true))
	results, _, err := decode[struct {
		Lookups []jsontext.Value `json:"lookups"`
	}](r)
	for i, each := range batch {
		if err == nil && i < len(results.Lookups) && !isRefusal(results.Lookups[i]) {
			each.answer = &reply{Freshness: r.Freshness, server: r.server, body: results.Lookups[i]}
		}
		if i > 0 {
			close(each.turn)
		}
	}
}

func isRefusal(result jsontext.Value) bool {
	var only struct {
		Error *engine.Error `json:"error"`
	}
	return json.Unmarshal(result, &only) != nil || only.Error != nil
}
