package plan_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/plan"
)

// readVectors loads what upstream's own functions answered; see testdata/README.md.
func readVectors[T any](t *testing.T, name string, least int) []T {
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
	if len(vectors) < least {
		t.Fatalf("%s has %d cases, want at least %d", name, len(vectors), least)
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

// A releaseVector is a layout and upstream's answer, or else the names in one part of its handshake.
type releaseVector struct {
	Shared, Producer, Consumer string
	Rejected                   bool
	Sources                    [][]int
	Handshake                  string
	Names                      []string
}

func TestVerdictsAndSendersMatchEachRecordedRelease(t *testing.T) {
	paths, err := filepath.Glob("testdata/releases/*.jsonl")
	testkit.Check(t, err)
	for _, path := range paths {
		name := filepath.Base(path)
		version := regexp.MustCompile(`\d.*`).FindString(strings.TrimSuffix(name, ".jsonl"))
		t.Run(name, func(t *testing.T) {
			for _, v := range readVectors[releaseVector](t, "releases/"+name, 100) {
				if v.Handshake == "" {
					checkVerdictAndSenders(t, version, &v)
				}
			}
		})
	}
}

// With nothing left unsaid, exactly what upstream refuses fails, and all else pairs.
func checkVerdictAndSenders(t *testing.T, version string, v *releaseVector) {
	t.Helper()
	p, c := specs("hybrid=false version="+version+" "+v.Shared, v.Producer, v.Consumer)
	got, want := plan.New(p, c), plan.Pairs
	if v.Rejected {
		want = plan.Fails
	}
	if got.Verdict != want {
		t.Errorf("%+v: the verdict is %s: %v %v", *v, got.Verdict, got.Reasons, got.Doubts)
		return
	}
	sources := make([][]int, len(v.Sources))
	for _, l := range got.Links {
		if v.Sources != nil && (l.Action == plan.ActionTransfer || l.PerRequest) {
			sources[l.Consumer.TP] = append(sources[l.Consumer.TP], p.Parallel.WithDefaults().Index(l.Producer))
		}
	}
	if !slices.EqualFunc(sources, v.Sources, slices.Equal) {
		t.Errorf("%+v: got %v", *v, sources)
	}
}

func TestAReleaseCountsAsCheckedOnlyWithItsRecord(t *testing.T) {
	for project, version := range plan.CheckedReleases() {
		if paths, _ := filepath.Glob("testdata/releases/" + project + "-" + version + "*.jsonl"); len(paths) == 0 {
			t.Errorf("%s %s has no record", project, version)
		}
	}
}

func TestAllThatNIXLHashesIsARuleOrIsDocumentedAsNotDescribed(t *testing.T) {
	rules := map[string]string{
		"vllm_version": "kv.engine_version", "nixl_connector_version": "kv.engine_version", "model": "kv.model_path",
		"dtype": "kv.model_dtype", "num_kv_heads": "model.kv_heads", "num_hidden_layers": "model.layers",
		"attn_backend_name": "kv.attention_backend", "cache_dtype": "kv.dtype_setting", "is_hma_enabled": "kv.hybrid_manager",
		"sliding_window_cache_dtype": "kv.sliding_window_dtype", "speculative_config": "kv.draft", "transfer_mode": "connector",
		"draft method": "kv.draft", "draft model": "kv.draft_model", "draft revision": "kv.draft_model",
	}
	_, undescribed, _ := strings.Cut(testkit.ReadFile(t, "../docs/reference/pairing.md"), "### What specs do not describe")
	undescribed, _, _ = strings.Cut(undescribed, "\n#")
	hashed := 0
	for _, v := range readVectors[releaseVector](t, "releases/vllm-"+plan.CheckedReleases()["vllm"]+".jsonl", 100) {
		prefix, isHash := map[string]string{"hash": "", "hash of the draft": "draft "}[v.Handshake]
		if !isHash {
			continue
		}
		for _, name := range v.Names {
			hashed++
			isRule := slices.ContainsFunc(plan.Fields(), func(f plan.Field) bool {
				compared := f.Equal && (f.Connectors == nil || slices.Contains(f.Connectors, engine.NIXL))
				return f.Name == rules[prefix+name] && (compared || f.Name == "connector")
			})
			if !isRule && !strings.Contains(undescribed, "`"+name+"`") {
				t.Errorf("%s%s has no rule, and docs/reference/pairing.md does not name it", prefix, name)
			}
		}
	}
	if hashed < len(rules) {
		t.Errorf("the record has only %d of the hash's factors", hashed)
	}
}
