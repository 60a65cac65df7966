// Package dynamo feeds Dynamo's KV indexer, which notices neither an engine's death nor its restart.
package dynamo

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/feed/workerapi"
)

const (
	callTimeout = 2 * time.Second
	// The indexer has no place for a label. So an instance id has a digest of the boot id in its low bootBits,
	// and one of the owner in the others.
	bootBits = 40
)

// Options configure the feed of an indexer.
type Options struct {
	// URLs has one for each replica, with commas.
	URLs         string
	RoutingGroup string
	Owner        feed.Owner
	OnFailedCall func(method string)
}

type index struct {
	Options
	client   *http.Client
	replicas []*replica
	// mark is the owner's part of an id.
	mark uint64
	// known has the boots of the last Table, and the earlier ones that a replica still has, by instance id.
	known map[uint64]*engine.Summary
	// vouched has the ids that the last Table shows to live, if that was settled.
	vouched map[uint64]bool
	settled bool
}

// New returns an Index that gives each replica the KV event sources of the boots that live.
func New(o Options) (feed.Index, error) {
	if o.RoutingGroup == "" {
		return nil, errors.New("--routing-group is empty: want a name")
	}
	x := &index{
		Options: o, mark: digest(strings.Join([]string{o.Owner.Name, o.Owner.Filter, o.RoutingGroup}, "\n")) >> bootBits,
		client: &http.Client{Timeout: callTimeout, Transport: &http.Transport{IdleConnTimeout: time.Minute}}, // With no proxy.
	}
	for typed := range strings.SplitSeq(o.URLs, ",") {
		url, err := workerapi.CleanURL(typed)
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(x.replicas, func(r *replica) bool { return r.server.URL == url }) {
			x.replicas = append(x.replicas, &replica{server: workerapi.Server{Client: x.client, URL: url}, onFailedCall: o.OnFailedCall})
		}
	}
	return x, nil
}

func digest(text string) uint64 {
	sum := sha256.Sum256([]byte(text))
	return binary.BigEndian.Uint64(sum[:])
}

func (x *index) idOf(bootID string) uint64 { return x.mark<<bootBits | digest(bootID)>>(64-bootBits) }

func (x *index) Close() { x.client.CloseIdleConnections() }

// onEach returns the replicas' problems, in their order.
func (x *index) onEach(do func(*replica) []error) []error {
	var running sync.WaitGroup
	problems := make([][]error, len(x.replicas))
	for i, r := range x.replicas {
		running.Go(func() { problems[i] = do(r) })
	}
	running.Wait()
	return slices.Concat(problems...)
}

// List fails only if no replica answers. Apply names the others.
func (x *index) List(ctx context.Context) (feed.Listing, error) {
	problems := x.onEach(func(r *replica) []error {
		r.list(ctx, func(id uint64) bool { return id>>bootBits == x.mark })
		return []error{r.err}
	})
	if !slices.Contains(problems, nil) {
		return feed.Listing{}, errors.Join(problems...)
	}
	// Apply makes each replica equal to the decision, so a boot can take its predecessor's place in one step.
	return feed.Listing{Traits: feed.Traits{Atomic: true, ListsLate: true}}, nil
}

// Recognize lists a boot that any replica has.
func (x *index) Recognize(t feed.Table) (workers []feed.Listed) {
	before := x.known
	x.known, x.vouched, x.settled = map[uint64]*engine.Summary{}, map[uint64]bool{}, t.Settled
	for _, e := range slices.Concat(t.Reports, t.Engines) {
		if id := x.idOf(e.BootID); !e.Provisional {
			x.known[id], x.vouched[id] = e, t.Settled && e.State == engine.Ready
		}
	}
	byEndpoint := map[string][]*engine.Summary{}
	for _, r := range x.replicas {
		for _, i := range r.instances {
			if e := cmp.Or(x.known[i.ID], before[i.ID]); e != nil {
				key := engine.CanonicalEndpoint(e.Endpoint)
				x.known[i.ID], byEndpoint[key] = e, append(byEndpoint[key], e)
			}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(byEndpoint)) {
		engines := slices.SortedFunc(slices.Values(byEndpoint[key]), func(a, b *engine.Summary) int {
			return cmp.Or(cmp.Compare(a.Parallel.DPOffset, b.Parallel.DPOffset), cmp.Compare(a.BootID, b.BootID))
		})
		workers = append(workers, feed.Listed{Worker: feed.NewWorker(slices.Compact(engines)...), Owner: x.Owner, Healthy: true})
	}
	return workers
}

func (x *index) Check(_ context.Context, engines []*engine.Summary) map[string]error {
	refused := map[string]error{}
	for _, e := range engines {
		switch {
		case len(e.KVEvents) == 0:
			refused[e.Name] = errors.New("it has no KV event source: start it with --kv-events-config, and see its warnings")
		case slices.ContainsFunc(e.KVEvents, func(s engine.KVEventSource) bool { return s.BlockSize == 0 }):
			refused[e.Name] = errors.New("the block size of its KV events is unknown: start vLLM without --disable-log-stats")
		}
	}
	return refused
}

func (x *index) Apply(ctx context.Context, changes feed.Changes) []error {
	var wanted []registration
	fed, sockets := map[uint64]bool{}, map[string]bool{}
	for _, w := range slices.Concat(changes.Keep, changes.Add) {
		for i, boot := range w.Boots {
			id, spec := x.idOf(boot.ID), &engine.Spec{}
			if e := x.known[id]; e != nil {
				spec = &e.Spec
			} else if i == 0 && w.Spec != nil {
				spec = w.Spec
			}
			fed[id] = true
			for _, s := range spec.KVEvents {
				sockets[s.Endpoint] = true
				wanted = append(wanted, registration{id, spec.Model.Name, x.RoutingGroup, s.DP, s.Endpoint, s.ReplayEndpoint, s.BlockSize})
			}
		}
	}
	mustLeave := func(i instance) bool {
		switch {
		case fed[i.ID] || x.vouched[i.ID]: // The second outlives a restart of another DP engine at its endpoint.
			return false
		case x.known[i.ID] != nil || x.settled:
			return true
		}
		// An earlier feed has added it, and the registry may yet hear of it, unless another boot has its socket.
		return slices.ContainsFunc(slices.Collect(maps.Values(i.Endpoints)), func(socket string) bool { return sockets[socket] })
	}
	return x.onEach(func(r *replica) []error { return r.sync(ctx, wanted, mustLeave) })
}
