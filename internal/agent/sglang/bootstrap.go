package sglang

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"strconv"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
)

// Bootstrap implements stock.Kind.
func (Kind) Bootstrap() *stock.Bootstrap { return bootstrap }

const bootstrapName = "sglang"

var bootstrap = &stock.Bootstrap{
	Name: bootstrapName, Connectors: []engine.Connector{engine.SGLang}, TellsSizes: true,
	NewReader: func(at probe.Server) stock.RankReader { return &reader{server: at} },
}

// reader reads SGLang's server, which gives one rank per request.
type reader struct {
	server probe.Server
	// complete is the last reading, if it had every rank. spotChecks picks the rank to ask for next.
	complete   stock.Reading
	spotChecks int
}

// topology is the reply to the rank -1. Zero is "absent or null".
type topology struct {
	TP       int    `json:"attn_tp_size"`
	CP       int    `json:"attn_cp_size"`
	DP       int    `json:"dp_size"`
	PP       int    `json:"pp_size"`
	PageSize int    `json:"page_size"`
	DType    string `json:"kv_cache_dtype"`
}

func (s *reader) Read(ctx context.Context) (stock.Reading, error) {
	last := s.complete
	s.complete = stock.Reading{}
	r, err := s.topology(ctx)
	if err != nil || r.Parallel.TP == 0 {
		return r, err
	}
	// The server shares a process with the engine's HTTP front, so a known engine
	// is asked for one rank and not for each. That is enough, as a restart changes every rank's port.
	if r.KV == last.KV && reflect.DeepEqual(r.Parallel, last.Parallel) {
		s.spotChecks++
		same, err := s.stillHas(ctx, last.Workers[s.spotChecks%len(last.Workers)])
		if err != nil {
			return stock.Reading{}, err
		}
		if same {
			s.complete = last
			return last, nil
		}
	}
	r.Workers, err = s.ranks(ctx, r.Parallel)
	if err != nil {
		return stock.Reading{}, err
	}
	if len(r.Workers) == r.Parallel.Size() {
		s.complete = r
	}
	return r, nil
}

func (s *reader) topology(ctx context.Context) (stock.Reading, error) {
	status, body, err := s.route(ctx, engine.Rank{DP: -1, PP: -1, TP: -1, PCP: -1})
	if err != nil || status == http.StatusServiceUnavailable {
		return stock.Reading{}, err
	}
	if status == http.StatusBadRequest {
		return stock.Reading{}, fmt.Errorf("%w; the agent needs SGLang 0.5.10 or later",
			stock.NoBootstrapServer(bootstrapName, s.server, status, body))
	}
	var t topology
	if status != http.StatusOK || json.Unmarshal(body, &t) != nil || t.TP == 0 {
		return stock.Reading{}, stock.NoBootstrapServer(bootstrapName, s.server, status, body)
	}
	p := engine.Parallel{DP: t.DP, PP: t.PP, TP: t.TP, PCP: t.CP}.WithDefaults()
	most := engine.Limits{}.WithDefaults().Workers
	if min(p.DP, p.PP, p.TP, p.PCP) < 1 || max(p.DP, p.PP, p.TP, p.PCP) > most || p.Size() > most {
		return stock.Reading{}, fmt.Errorf("%s reports dp %d x pp %d x tp %d x cp %d: want 1 to %d ranks",
			s.server.Base, p.DP, p.PP, p.TP, p.PCP, most)
	}
	kv := engine.KV{DTypeSetting: t.DType, BlockSize: t.PageSize}
	if t.DType != "auto" { // That means "the model's", and would equal no peer's real dtype.
		kv.DType = t.DType
	}
	return stock.Reading{Parallel: p, KV: kv}, nil
}

func (s *reader) ranks(ctx context.Context, p engine.Parallel) ([]engine.Worker, error) {
	var workers []engine.Worker
	for i := range p.Size() {
		w, present, err := s.rank(ctx, p.RankAt(i))
		if err != nil {
			return nil, err
		}
		if present {
			workers = append(workers, w)
		}
	}
	if len(workers) < 2 {
		return workers, nil
	}
	// If the engine restarted during the loop, the list mixes the ranks of two boots.
	same, err := s.stillHas(ctx, workers[0])
	if err != nil {
		return nil, err
	}
	if !same {
		return nil, fmt.Errorf("the ranks at %s changed while they were being read", s.server.Base)
	}
	return workers, nil
}

func (s *reader) stillHas(ctx context.Context, w engine.Worker) (bool, error) {
	now, _, err := s.rank(ctx, w.Rank)
	return reflect.DeepEqual(now, w), err
}

func (s *reader) rank(ctx context.Context, r engine.Rank) (w engine.Worker, present bool, err error) {
	status, body, err := s.route(ctx, r)
	if err != nil || status == http.StatusNotFound || status == http.StatusServiceUnavailable {
		return w, false, err
	}
	var at struct {
		Host string `json:"rank_ip"`
		Port int    `json:"rank_port"`
	}
	if status != http.StatusOK || json.Unmarshal(body, &at) != nil || at.Port == 0 {
		return w, false, stock.NoBootstrapServer(bootstrapName, s.server, status, body)
	}
	return engine.Worker{Rank: r, Host: at.Host, Ports: map[string]int{stock.RankPort: at.Port}}, true, nil
}

func (s *reader) route(ctx context.Context, r engine.Rank) (status int, body []byte, err error) {
	return s.server.Request(ctx, "/route?"+url.Values{
		"prefill_dp_rank": {strconv.Itoa(r.DP)},
		"prefill_cp_rank": {strconv.Itoa(r.PCP)},
		"target_tp_rank":  {strconv.Itoa(r.TP)},
		"target_pp_rank":  {strconv.Itoa(r.PP)},
	}.Encode())
}
