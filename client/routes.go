package client

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// Handshake is one worker's share of a plan, with its peers' data.
type Handshake struct {
	// Engine is the peer.
	Engine  engine.Summary `json:"engine"`
	Workers []PeerWorker   `json:"workers"`
}

// PeerWorker is a worker of the peer, and what to do with it.
type PeerWorker struct {
	engine.Worker
	plan.Duty
}

// Publish declares everything that one lease holds, once. Register also keeps it published.
func (c *Client) Publish(ctx context.Context, name string, r *engine.Registration) (*engine.Registered, error) {
	return decodeValue[engine.Registered](c.do(ctx, c.publication(name, r)))
}

func (c *Client) publication(name string, r *engine.Registration) request {
	return c.writeEngine(http.MethodPut, name, "", r)
}

// Renew renews a lease once. engine.CodeLeaseNotFound means "publish again".
func (c *Client) Renew(ctx context.Context, lease string) (*engine.Renewed, error) {
	return decodeValue[engine.Renewed](c.do(ctx, c.renewal(lease)))
}

func (c *Client) renewal(lease string) request {
	return c.leaseRequest(http.MethodPost, lease, "/renew")
}

func (c *Client) leaseRequest(method, lease, rest string) request {
	lease, err := engine.ParseUUID("lease", lease)
	return request{method: method, path: c.path("/leases/" + lease + rest), timeout: c.timeout, hedgeAfter: readHedgeDelay, err: err}
}

// Release gives up a lease, with engine.ReasonStopped (the default) or engine.ReasonCrashed.
func (c *Client) Release(ctx context.Context, lease, reason string) error {
	req := c.leaseRequest(http.MethodDelete, lease, "")
	req.query = nonEmpty("reason", reason)
	return c.do(ctx, req).err
}

// EndBoot ends the whole boot that a lease belongs to, and records how.
func (c *Client) EndBoot(ctx context.Context, lease string, exit engine.Exit) error {
	req := c.leaseRequest(http.MethodDelete, lease, "")
	req.query = nonEmpty("scope", "boot", "reason", exit.Reason, "signal", exit.Signal)
	if exit.Code != nil {
		req.query.Set("exit_code", strconv.Itoa(*exit.Code))
	}
	return c.do(ctx, req).err
}

// List returns engines by name.
func (c *Client) List(ctx context.Context, q ListQuery) (*engine.List, Freshness, error) {
	list, freshness, err := decode[engine.List](c.do(ctx, c.read(c.path("/engines"), q.values())))
	freshness.Settled = freshness.Settled && (list == nil || list.Settled)
	return list, freshness, err
}

// Get returns an engine's summary, also when it is down.
func (c *Client) Get(ctx context.Context, name string) (*engine.Summary, Freshness, error) {
	return decode[engine.Summary](c.do(ctx, c.readEngine(name, "", nil)))
}

// Ranks returns the ranks that are present, in any state of the engine.
func (c *Client) Ranks(ctx context.Context, name string) (*engine.Ranks, Freshness, error) {
	return decode[engine.Ranks](c.do(ctx, c.readEngine(name, "/ranks", nil)))
}

// History returns a name's boots, newest first.
func (c *Client) History(ctx context.Context, name string) (*engine.History, Freshness, error) {
	return decode[engine.History](c.do(ctx, c.readEngine(name, "/history", nil)))
}

// Lookup returns an engine's workers, or engine.CodeNotFound, CodeSuperseded,
// CodeDown, CodeIncomplete or CodeVersionChanged.
func (c *Client) Lookup(ctx context.Context, q LookupQuery) (*engine.Lookup, Freshness, error) {
	return decode[engine.Lookup](c.do(ctx, c.lookup(q)))
}

func (c *Client) lookup(q LookupQuery) request {
	return c.readEngine(q.Name, "/workers", q.values()).waiting(q.Wait)
}

// Handshake returns one worker's peers. Its errors are Lookup's, and engine.CodeIncompatible.
func (c *Client) Handshake(ctx context.Context, q HandshakeQuery) (*Handshake, Freshness, error) {
	return decode[Handshake](c.do(ctx, c.handshake(q)))
}

func (c *Client) handshake(q HandshakeQuery) request {
	return c.read(c.path("/handshake"), q.values()).waiting(q.Wait)
}

// Plan says whether two engines can pair, and how. Incompatibility is an answer, not an error.
func (c *Client) Plan(ctx context.Context, producer, consumer string) (*plan.Plan, Freshness, error) {
	return decode[plan.Plan](c.do(ctx, c.read(c.path("/plan"), nonEmpty("producer", producer, "consumer", consumer))))
}

// Transfer has the registry compute the legs of one request. It does not use o.Rand.
// Table.Transfer does the same without the network.
func (c *Client) Transfer(ctx context.Context, producer, consumer string, o plan.TransferOptions) (*plan.Transfer, Freshness, error) {
	req := struct {
		Producer    string `json:"producer"`
		Consumer    string `json:"consumer"`
		ProducerDP  *int   `json:"producer_dp,omitzero"`
		ConsumerDP  *int   `json:"consumer_dp,omitzero"`
		CallbackURL string `json:"callback_url,omitzero"`
	}{producer, consumer, o.ProducerDP, o.ConsumerDP, o.CallbackURL}
	return decode[plan.Transfer](c.do(ctx, c.write(http.MethodPost, c.path("/transfers"), req)))
}

// Drain takes an engine out of routing. It can still be looked up.
func (c *Client) Drain(ctx context.Context, name string, req engine.DrainRequest) (*engine.Summary, error) {
	return decodeValue[engine.Summary](c.do(ctx, c.writeEngine(http.MethodPut, name, "/drain", req)))
}

// Undrain ends a drain. bootID, unless empty, must be the current boot.
func (c *Client) Undrain(ctx context.Context, name, bootID string) (*engine.Summary, error) {
	return decodeValue[engine.Summary](c.do(ctx, c.writeEngine(http.MethodDelete, name, "/drain", engine.DrainRequest{BootID: bootID})))
}

// Evict ends a boot for good: the current one if bootID is empty. Another boot
// than the current one is engine.CodeSuperseded.
func (c *Client) Evict(ctx context.Context, name, bootID string) error {
	return c.EvictWith(ctx, name, engine.EvictRequest{BootID: bootID})
}

// EvictWith is Evict, with a reason for the namespace's events.
func (c *Client) EvictWith(ctx context.Context, name string, r engine.EvictRequest) error {
	req := c.writeEngine(http.MethodDelete, name, "", nil)
	req.query = nonEmpty("boot_id", r.BootID, "reason", r.Reason)
	return c.do(ctx, req).err
}

// Namespaces lists the namespaces that the token may read.
func (c *Client) Namespaces(ctx context.Context) (*engine.Namespaces, Freshness, error) {
	return decode[engine.Namespaces](c.do(ctx, c.read("/v1/namespaces", nil)))
}

// Status returns one replica's health and counters.
func (c *Client) Status(ctx context.Context) (*engine.Status, error) {
	return decodeValue[engine.Status](c.do(ctx, c.read("/v1/status", nil)))
}

func (c *Client) path(rest string) string { return "/v1/namespaces/" + c.namespace + rest }

func (c *Client) read(path string, query url.Values) request {
	if c.cached {
		if query == nil {
			query = url.Values{}
		}
		query.Set("consistency", "cached")
	}
	return request{method: http.MethodGet, path: path, query: query, timeout: c.timeout, hedgeAfter: readHedgeDelay}
}

func (r request) waiting(wait time.Duration) request {
	r.wait = max(wait, 0)
	return r
}

func (c *Client) readEngine(name, rest string, query url.Values) request {
	req := c.read(c.path("/engines/"+name+rest), query)
	req.err = engine.CheckName("the engine's name", name)
	return req
}

func (c *Client) write(method, path string, body any) request {
	req := request{method: method, path: path}
	if body != nil {
		encoded, err := json.Marshal(body)
		req.body = encoded
		if err != nil {
			req.err = engine.Errorf(engine.CodeInvalid, "the request cannot be written as JSON: %v", err)
		}
	}
	// A second more for each MiB, which the server writes to etcd before it answers.
	req.timeout = c.timeout + time.Duration(len(req.body)>>20)*time.Second
	return req
}

func (c *Client) writeEngine(method, name, rest string, body any) request {
	if err := engine.CheckName("the engine's name", name); err != nil {
		return request{err: err}
	}
	return c.write(method, c.path("/engines/"+name+rest), body)
}

func decode[T any](r reply) (*T, Freshness, error) {
	if r.err != nil {
		return nil, r.Freshness, r.err
	}
	v := new(T)
	if err := json.Unmarshal(r.body, v); err != nil {
		return nil, r.Freshness, fmt.Errorf("reading the registry's reply: %w", err)
	}
	return v, r.Freshness, nil
}

// decodeValue is decode for replies that say nothing of freshness.
func decodeValue[T any](r reply) (*T, error) {
	v, _, err := decode[T](r)
	return v, err
}
