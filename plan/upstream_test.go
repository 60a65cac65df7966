package plan_test

import (
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"slices"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/plan"
)

// readVectors loads what upstream's own functions answered; see testdata/README.md.
func readVectors[T any](t *testing.T, name string, count int) []T {
	t.Helper()
	file, err := os.Open("testdata/" + name)
	testkit.Check(t, err)
	defer file.Close()
	var vectors []T
	decoder := json.NewDecoder(file)
	decoder.DisallowUnknownFields()
	for decoder.More() {
		var v T
		testkit.Check(t, decoder.Decode(&v))
		vectors = append(vectors, v)
	}
	if len(vectors) != count {
		t.Fatalf("%s has %d cases, want %d", name, len(vectors), count)
	}
	return vectors
}

type vllmRank struct {
	TP              int
	Handshake, Read []int
}

type vllmVector struct {
	Producer, Consumer engine.Parallel
	KVHeads            int `json:"kv_heads"`
	MLA, Rejected      bool
	Reason             string
	Axis               string `json:"producer_rank_axis"`
	Completions        int    `json:"completions_per_producer_rank"`
	Ranks              []vllmRank
}

func TestRankMappingsMatchVLLM(t *testing.T) {
	codes := map[string]string{
		"tp_not_divisible": plan.TPNotDivisible, "dcp_not_divisible": plan.DCPMismatch, "replicated_pcp_with_dcp_consumer": plan.DCPMismatch,
	}
	for _, test := range []struct {
		file   string
		count  int
		shared string
	}{
		{"vllm_tp_vectors.jsonl", 270, "nixl"},
		{"vllm_mooncake_tp_vectors.jsonl", 270, "mooncake +replicated_heads"},
		{"vllm_mooncake_tp_vectors.jsonl", 270, "generic"},
		{"vllm_cp_vectors.jsonl", 158, "nixl +unequal_dcp"},
		{"vllm_cp_vectors.jsonl", 158, "generic +unequal_dcp"},
	} {
		for i, v := range readVectors[vllmVector](t, test.file, test.count) {
			p, c := specs(fmt.Sprintf("%s heads=%d mla=%v", test.shared, v.KVHeads, v.MLA), "", "")
			p.Parallel, c.Parallel = v.Producer, v.Consumer
			where := fmt.Sprintf("%s:%d as %s", test.file, i+1, test.shared)
			reasons := plan.New(p, c).Reasons
			if v.Rejected != (len(reasons) > 0) ||
				v.Reason != "" && !slices.ContainsFunc(reasons, func(r engine.Mismatch) bool { return r.Code == codes[v.Reason] }) {
				t.Errorf("%s: got %v, want rejected %v %s", where, reasons, v.Rejected, v.Reason)
				continue
			}
			for _, want := range v.Ranks {
				peers, err := plan.Share(p, c, plan.Consumer, engine.Rank{TP: want.TP})
				got := vllmRank{TP: want.TP}
				for _, peer := range peers {
					rank, other := peer.Rank.TP, peer.Rank.PCP
					if v.Axis == "pcp" {
						rank, other = other, rank
					}
					got.Handshake = append(got.Handshake, rank)
					if peer.Action == plan.ActionTransfer {
						got.Read = append(got.Read, rank)
					}
					if other != 0 || v.Completions > 0 && peer.Links != v.Completions {
						t.Errorf("%s: got the peer %+v, want %d links", where, peer, v.Completions)
					}
				}
				if err != nil || !reflect.DeepEqual(got, want) {
					t.Errorf("%s: got %+v, %v, want %+v", where, got, err, want)
				}
			}
		}
	}
}

func TestTheDefaultSplitMatchesVLLM(t *testing.T) {
	type vector struct {
		Layers, PP int
		Ranges     [][2]int
	}
	for _, v := range readVectors[vector](t, "vllm_pp_vectors.jsonl", 140) {
		var got [][2]int
		for _, l := range plan.New(specs(fmt.Sprintf("layers=%d", v.Layers), fmt.Sprintf("pp=%d", v.PP), "")).Links {
			got = append(got, l.Layers)
		}
		if !slices.Equal(got, v.Ranges) {
			t.Errorf("%d layers in %d stages: got %v, want %v", v.Layers, v.PP, got, v.Ranges)
		}
	}
}

func TestVerdictsAndSendersMatchUpstream(t *testing.T) {
	checkVerdictsAndSenders(t, "upstream_vectors.jsonl", 904, 0)
	checkVerdictsAndSenders(t, "newer_vectors.jsonl", 1374, 4)
}

// checkVerdictsAndSenders lets a given number of the layouts that upstream takes be unsupported, which only warns.
func checkVerdictsAndSenders(t *testing.T, file string, count, unsupported int) {
	type vector struct {
		Shared, Producer, Consumer string
		Rejected                   bool
		Sources                    [][]int
	}
	for _, v := range readVectors[vector](t, file, count) {
		p, c := specs(v.Shared, v.Producer, v.Consumer)
		got := plan.New(p, c)
		if !v.Rejected && len(got.Reasons) == 1 && got.Reasons[0].Code == plan.Unsupported {
			unsupported--
			continue
		}
		if got.Compatible == v.Rejected {
			t.Errorf("%+v: got the reasons %v", v, got.Reasons)
			continue
		}
		sources := make([][]int, len(v.Sources))
		for _, l := range got.Links {
			if v.Sources != nil && (l.Action == plan.ActionTransfer || l.PerRequest) {
				sources[l.Consumer.TP] = append(sources[l.Consumer.TP], p.Parallel.WithDefaults().Index(l.Producer))
			}
		}
		if !slices.EqualFunc(sources, v.Sources, slices.Equal) {
			t.Errorf("%+v: got %v", v, sources)
		}
	}
	if unsupported != 0 {
		t.Errorf("%s: the count of unsupported layouts is off by %d", file, -unsupported)
	}
}
