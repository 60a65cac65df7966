package operate

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/probe"
	"github.com/kvregistry/kvregistry/plan"
)

// probesAtOnce bounds the load of probing a whole fleet.
const probesAtOnce = 8

// Probes is what some real requests have shown.
type Probes struct {
	Requests []Probed `json:"requests"`
	// Untried has the ready engines that no request went through.
	Untried []Untried `json:"untried"`
}

// Probed is one request. It has a Router, or else a Producer and a Consumer, which are one engine if that does both legs.
type Probed struct {
	Producer string  `json:"producer,omitzero"`
	Consumer string  `json:"consumer,omitzero"`
	Router   string  `json:"router,omitzero"`
	Model    string  `json:"model"`
	Seconds  float64 `json:"seconds"`
	// Failure is absent if the request worked.
	Failure *probe.Failure `json:"failure,omitzero"`
}

// Untried is why an engine got no request.
type Untried struct {
	Engine string `json:"engine"`
	Reason string `json:"reason"`
}

// Failed counts the requests that did not work.
func (p *Probes) Failed() (n int) {
	for _, r := range p.Requests {
		if r.Failure != nil {
			n++
		}
	}
	return n
}

// ProbePair sends a request through two engines that may pair. A drained one is tried too, as that is when it is mended.
func ProbePair(ctx context.Context, p probe.Prober, e *Explanation) *Probes {
	producer, consumer := e.Producer.Engine, e.Consumer.Engine
	producer.State, consumer.State = engine.Ready, engine.Ready
	return &Probes{Requests: []Probed{send(ctx, p, route{&producer, &consumer})}}
}

// ProbeRouter sends one request for the model, or else for each that the router lists.
func ProbeRouter(ctx context.Context, p probe.Prober, url, model string) (*Probes, error) {
	listed, err := p.Models(ctx, url)
	if err != nil {
		return nil, err
	}
	models := slices.Compact(slices.Sorted(slices.Values(listed)))
	if model != "" {
		models = []string{model}
	}
	if len(models) == 0 {
		return nil, fmt.Errorf("the router at %s lists no model, so it may have no engines: name one with --model", url)
	}
	probes := &Probes{}
	for _, model := range models {
		r := p.Router(ctx, url, model).Wait()
		// SGLang repeats whatever name a request gives.
		if r.Worked() && len(listed) > 0 && !slices.Contains(listed, model) {
			r.Failure = &probe.Failure{Leg: engine.Both, At: "the router", How: fmt.Sprintf("was answered, but the router lists only %q", listed)}
		}
		probes.Requests = append(probes.Requests, Probed{Router: url, Model: model, Seconds: r.Took.Seconds(), Failure: r.Failure})
	}
	return probes, nil
}

// ProbeAll sends a request through each ready engine that the filter selects. Once ctx has ended, it starts no more.
func ProbeAll(ctx context.Context, c *client.Client, p probe.Prober, filter client.Filter) (*Probes, client.Freshness, error) {
	list, freshness, err := c.List(ctx, client.ListQuery{Filter: filter, State: engine.Ready})
	if err != nil {
		return nil, freshness, err
	}
	routes, untried := cover(list.Engines)
	probes := &Probes{Requests: make([]Probed, len(routes)), Untried: untried}
	var running errgroup.Group
	running.SetLimit(probesAtOnce)
	for i, r := range routes {
		running.Go(func() error {
			if ctx.Err() == nil {
				probes.Requests[i] = send(ctx, p, r)
			}
			return ctx.Err()
		})
	}
	return probes, freshness, running.Wait()
}

// route has one engine twice if that does both legs.
type route struct{ producer, consumer *engine.Summary }

func send(ctx context.Context, p probe.Prober, r route) Probed {
	var result probe.Result
	if r.producer.Name == r.consumer.Name {
		result = p.Engine(ctx, r.producer).Wait()
	} else {
		result = p.Pair(ctx, r.producer, r.consumer).Wait()
	}
	return Probed{
		Producer: r.producer.Name, Consumer: r.consumer.Name, Model: r.producer.Model.Name,
		Seconds: result.Took.Seconds(), Failure: result.Failure,
	}
}

// cover returns few routes that have each engine. A pair is of one pool and has the verdict pairs,
// since a mismatch can end a stock decoder. Partners take turns, so that one at fault spoils few requests.
func cover(engines []engine.Summary) (routes []route, untried []Untried) {
	byName, uses := map[string]*engine.Summary{}, map[string]int{}
	var paired []*engine.Summary
	for i := range engines {
		switch e := &engines[i]; {
		case e.Endpoint == "":
			untried = append(untried, Untried{e.Name, "it has no endpoint"})
		case e.Role == engine.Both:
			routes = append(routes, route{e, e})
		default:
			byName[e.Name], paired = e, append(paired, e)
		}
	}
	tryWith := func(name string, partners []string, routeWith func(partner string) route) {
		if uses[name] > 0 {
			return
		}
		leastUsed := slices.SortedStableFunc(slices.Values(partners), func(a, b string) int { return cmp.Compare(uses[a], uses[b]) })
		for _, partner := range leastUsed {
			if r := routeWith(partner); plan.Judge(&r.producer.Spec, &r.consumer.Spec).Outcome() == plan.Pairs {
				routes, uses[name], uses[partner] = append(routes, r), 1, uses[partner]+1
				return
			}
		}
		untried = append(untried, Untried{name, "it has only doubtful partners: name one to try the two all the same"})
	}
	pools := plan.NewPools(paired)
	for _, pool := range pools.Pools {
		for _, name := range pool.Prefill {
			tryWith(name, pool.Decode, func(partner string) route { return route{byName[name], byName[partner]} })
		}
		for _, name := range pool.Decode {
			tryWith(name, pool.Prefill, func(partner string) route { return route{byName[partner], byName[name]} })
		}
	}
	for _, u := range pools.Unpaired {
		untried = append(untried, Untried{u.Name, "it is in no pool: see `kvregistry pools`"})
	}
	return routes, untried
}
