package plan_test

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/plan"
)

var update = flag.Bool("update", false, "rewrite the vectors that the Go and Python tests share")

func checkGolden[T any](t *testing.T, name string, vectors []T) {
	t.Helper()
	var got bytes.Buffer
	for _, v := range vectors {
		testkit.Check(t, json.NewEncoder(&got).Encode(v))
	}
	path := "../testdata/" + name
	if *update {
		testkit.Check(t, os.WriteFile(path, got.Bytes(), 0o644))
	}
	if want := testkit.ReadFile(t, path); want != got.String() {
		t.Errorf("%s differs. If that is meant, run go test ./plan -update and change the Python client too (-want +got):\n%s",
			path, cmp.Diff(want, got.String()))
	}
}

// randomWords describes one side, mostly with its defaults.
func randomWords(r *rand.Rand) string {
	var words []string
	for _, choices := range []string{
		"tp=2 tp=2 tp=4 tp=4 tp=8 tp=6 _ _", "pp=2 pp=3 _ _ _ _ _ _", "pcp=2 _ _ _ _", "dcp=2 dcp=2 dcp=4 _ _ _ _",
		"block=16 block=16 block=32 _", "layout=HND layout=NHD _ _", "layers=6 _",
	} {
		options := strings.Fields(choices)
		words = append(words, options[r.IntN(len(options))])
	}
	return strings.Join(strings.Fields(strings.ReplaceAll(strings.Join(words, " "), "_", "")), " ")
}

func TestSharedPairingVectorsAreCurrent(t *testing.T) {
	cases := pairingCases()
	r := rand.New(rand.NewPCG(1, 1))
	models := []string{"mla", "mla", "heads=2", "heads=8 mla=false", "mla +unequal_dcp", "heads=4 +replicated_heads",
		"mla +pcp_replicas +layer_split", "heads=2 hybrid +pcp_replicas"}
	for _, connector := range engine.Connectors() {
		for added := 0; added < 12; {
			v := pairingCase{shared: string(connector) + " " + models[r.IntN(len(models))], producer: randomWords(r), consumer: randomWords(r)}
			if p, c := specs(v.shared, v.producer, v.consumer); registrable(p) && registrable(c) {
				cases = append(cases, v)
				added++
			}
		}
	}
	type vector struct {
		Name     string            `json:"name"`
		Producer *engine.Spec      `json:"producer"`
		Consumer *engine.Spec      `json:"consumer"`
		Reasons  []engine.Mismatch `json:"reasons"`
		Failures int               `json:"failures"`
	}
	var vectors []vector
	for _, v := range cases {
		p, c := specs(v.shared, v.producer, v.consumer)
		vectors = append(vectors, vector{v.name(), p, c, plan.New(p, c).Reasons, len(plan.Failures(p, c))})
	}
	checkGolden(t, "pairing.jsonl", vectors)
}

type transferVector struct {
	Name         string          `json:"name"`
	Producer     *engine.Summary `json:"producer"`
	Consumer     *engine.Summary `json:"consumer"`
	ProducerDP   *int            `json:"producer_dp,omitzero"`
	ConsumerDP   *int            `json:"consumer_dp,omitzero"`
	CallbackURL  string          `json:"callback_url,omitzero"`
	Random       string          `json:"random"`
	Error        *engine.Error   `json:"error,omitzero"`
	Transfer     *plan.Transfer  `json:"transfer,omitzero"`
	Request      map[string]any  `json:"request,omitzero"`
	OtherReply   map[string]any  `json:"other_reply,omitzero"`
	ProducerBody map[string]any  `json:"producer_body,omitzero"`
	ConsumerBody map[string]any  `json:"consumer_body,omitzero"`
}

// asServed fills in a summary's defaults and empty lists, as the registry does.
func asServed(e *engine.Summary) *engine.Summary {
	e.Namespace, e.Generation, e.Version, e.Parallel = "default", 1, "v", e.Parallel.WithDefaults()
	e.Missing, e.Warnings, e.Hosts = []engine.Rank{}, []string{}, []string{}
	e.Replicas = append([]engine.Replica{}, e.Replicas...)
	return e
}

func TestSharedTransferVectorsAreCurrent(t *testing.T) {
	var vectors []transferVector
	source := rand.NewChaCha8([32]byte{})
	add := func(name string, p, c *engine.Summary, opts plan.TransferOptions, reply string) {
		var random bytes.Buffer
		if opts.Rand == nil {
			opts.Rand = source
		}
		if _, err := io.CopyN(&random, opts.Rand, 32); err != nil {
			t.Fatal(err)
		}
		v := transferVector{
			Name: string(p.Connector) + ": " + name, Producer: asServed(p), Consumer: asServed(c), Random: hex.EncodeToString(random.Bytes()),
			ProducerDP: opts.ProducerDP, ConsumerDP: opts.ConsumerDP, CallbackURL: opts.CallbackURL,
		}
		opts.Rand = &random
		transfer, err := plan.NewTransfer(p, c, opts)
		v.Error, _ = errors.AsType[*engine.Error](err)
		if err == nil {
			v.Transfer, v.OtherReply = &transfer, object(t, reply)
			v.Request = object(t, `{"prompt": "hi", "max_completion_tokens": 50, "min_tokens": 9, "stream": true,
				"stream_options": {"include_usage": true}, "stop": ["."], "stop_token_ids": [7], "ignore_eos": false, "max_output_tokens": 50,
				"kv_transfer_params": {"own": {"x": [1]}}}`)
			v.ProducerBody, v.ConsumerBody = transfer.Producer.Apply(v.Request, v.OtherReply), transfer.Consumer.Apply(v.Request, v.OtherReply)
		}
		vectors = append(vectors, v)
	}

	const reply = `{"id": "cmpl-1", "kv_transfer_params": {"remote_block_ids": [[7]], "remote_port": 1, "own": {"y": 2}}}`
	for _, connector := range engine.Connectors() {
		p, c := summaries(string(connector), "dp=3 tp=2", "dp=2")
		add("random ranks", p, c, plan.TransferOptions{CallbackURL: callback}, reply)

		offset := 4
		if connector == engine.SGLang {
			offset = 0
		}
		p, c = summaries(fmt.Sprintf("%s dp=2 offset=%d", connector, offset), "", "")
		p.Bootstrap.Host = "2001:db8::1"
		ones := bytes.NewReader(bytes.Repeat([]byte{0xff}, 32))
		add("chosen ranks, IPv6 and a null reply", p, c,
			plan.TransferOptions{ProducerDP: new(1), ConsumerDP: new(0), CallbackURL: callback, Rand: ones}, `{"kv_transfer_params": null}`)
	}
	for _, connector := range []string{"nixl", "sglang"} {
		p, c := summaries(connector, "", "")
		p.Workerless, p.Replicas, c.Workerless, c.Replicas, c.Endpoint = true, nil, true, nil, ""
		add("workerless engines", p, c, plan.TransferOptions{Rand: bytes.NewReader(make([]byte, 32))}, "{}")
	}
	for _, r := range refusals() {
		p, c := summaries(r.connector+" dp=2", "", "")
		var opts plan.TransferOptions
		r.modify(p, c, &opts)
		add(r.name, p, c, opts, "")
	}
	checkGolden(t, "transfers.jsonl", vectors)
}
