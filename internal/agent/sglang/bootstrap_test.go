package sglang_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/sglang"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
	"github.com/kvregistry/kvregistry/internal/agent/stock/stocktest"
)

func readerOf(t *testing.T, h http.HandlerFunc) stock.RankReader {
	return sglang.Kind{}.Bootstrap().NewReader(stocktest.Serve(t, h))
}

// replay answers as the recorded server last did, up to the line with the given note.
func replay(t *testing.T, file, until string) http.HandlerFunc {
	type exchange struct {
		Note, Method, Path, Response string
		Status                       int
	}
	text, err := os.ReadFile("testdata/" + file)
	if err != nil {
		t.Fatal(err)
	}
	var recorded []exchange
	for dec := json.NewDecoder(bytes.NewReader(text)); len(recorded) == 0 || recorded[len(recorded)-1].Note != until; {
		var e exchange
		if err := dec.Decode(&e); err != nil {
			t.Fatalf("looking for %q: %v", until, err)
		}
		recorded = append(recorded, e)
	}
	return func(w http.ResponseWriter, r *http.Request) {
		for _, e := range slices.Backward(recorded) {
			u, _ := url.Parse(e.Path)
			matches := e.Method == r.Method && u.Path == r.URL.Path
			for name := range u.Query() {
				matches = matches && u.Query().Get(name) == r.FormValue(name)
			}
			if matches {
				stocktest.Always(e.Status, e.Response)(w, r)
				return
			}
		}
		t.Errorf("nothing was recorded for %s", r.URL)
	}
}

func TestRecordedSGLangServers(t *testing.T) {
	sizes := engine.Parallel{DP: 2, PP: 1, TP: 2, PCP: 1, DCP: 1}
	kv := engine.KV{DType: "bfloat16", DTypeSetting: "bfloat16", BlockSize: 64}
	all := []engine.Worker{
		stocktest.Worker(0, 0, "192.0.2.10", 17000), stocktest.Worker(0, 1, "192.0.2.10", 17001),
		stocktest.Worker(1, 0, "192.0.2.11", 17002), stocktest.Worker(1, 1, "192.0.2.11", 17003),
	}
	for _, c := range []struct {
		file, until string
		want        stock.Reading
	}{
		{"sglang.jsonl", "sentinel with 3 of 4", stock.Reading{}},
		{"sglang.jsonl", "rank query dp1 tp1", stock.Reading{Parallel: sizes, KV: kv, Workers: all}},
	} {
		got, err := readerOf(t, replay(t, c.file, c.until)).Read(t.Context())
		if diff := cmp.Diff(c.want, got); err != nil || diff != "" {
			t.Errorf("%s at %q: error %v, diff:\n%s", c.file, c.until, err, diff)
		}
	}
}

// sglangWith is a stand-in with the given topology, whose ranks' ports start at base.
func sglangWith(topology string, base, requests *atomic.Int64) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		if tp := r.FormValue("target_tp_rank"); tp == "-1" {
			_, _ = io.WriteString(w, topology)
		} else {
			fmt.Fprintf(w, `{"rank_ip": "192.0.2.10", "rank_port": %d%s}`, base.Load(), tp)
		}
	}
}

func TestAKnownSGLangEngineCostsTwoRequestsAndARestartIsSeen(t *testing.T) {
	var base, requests atomic.Int64
	reader := readerOf(t, sglangWith(`{"attn_tp_size": 8, "dp_size": 1, "kv_cache_dtype": "auto"}`, &base, &requests))
	for _, step := range []struct{ base, requests int64 }{{100, 10}, {100, 2}, {100, 2}, {200, 11}, {200, 2}} {
		base.Store(step.base)
		got, err := reader.Read(t.Context())
		if err != nil || len(got.Workers) != 8 || got.Workers[7].Ports["zmq"] != int(step.base)*10+7 || got.KV.DType != "" {
			t.Fatalf("at base %d: got %+v, %v", step.base, got, err)
		}
		if n := requests.Swap(0); n != step.requests {
			t.Errorf("at base %d: %d requests, want %d", step.base, n, step.requests)
		}
	}
}

func TestARestartInTheMiddleOfAReadingGivesNoMixture(t *testing.T) {
	var base, requests atomic.Int64
	base.Store(100)
	server := sglangWith(`{"attn_tp_size": 4, "dp_size": 1}`, &base, &requests)
	got, err := readerOf(t, func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("target_tp_rank") == "2" {
			base.Store(200)
		}
		server(w, r)
	}).Read(t.Context())
	if err == nil || len(got.Workers) > 0 {
		t.Errorf("got %+v, %v; want an error", got, err)
	}
}

func TestRepliesThatMakeNoSenseAreNamed(t *testing.T) {
	for _, c := range []struct {
		status     int
		body, want string
	}{
		{404, `{"detail":"Not Found"}`, "not a bootstrap server of the kind sglang"},
		{400, `Missing inputs for bootstrap server.`, "SGLang 0.5.10 or later"},
		{200, `{}`, "not a bootstrap server"},
		{200, `<html>`, "not a bootstrap server"},
		{200, `{"attn_tp_size": 4294967296, "dp_size": 4294967296}`, "want 1 to 4096 ranks"},
		{200, `{"attn_tp_size": -2, "dp_size": -2}`, "want 1 to 4096 ranks"},
	} {
		if _, err := readerOf(t, stocktest.Always(c.status, c.body)).Read(t.Context()); err == nil ||
			!strings.Contains(err.Error(), c.want) {
			t.Errorf("answering %s: got %v, want %q", c.body, err, c.want)
		}
	}
}
