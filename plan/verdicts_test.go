package plan_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

func TestAPlanNamesWhatItCouldNotCompare(t *testing.T) {
	const sglang, hashed = "sglang dtype=bf16 setting=auto backend=nixl draft=none", "nixl hash=1 block=16 layout=HND"
	for _, v := range []pairingCase{
		{"", "", "", "kv.dtype"},
		{"", "dtype=auto", "dtype=auto", "kv.dtype"},
		{"dtype=fp8", "", "", ""},
		{"dtype=fp8", "fabric=a", "", "kv.fabric"},
		{"dtype=fp8", "pp=2 tp=2", "pp=3", "model.layers model.kv_heads"},
		{"dtype=fp8", "pp=2 tp=2 layers=6 heads=2", "pp=3", ""},
		{"dtype=fp8 mla tp=2 dcp=2", "block=16", "", "kv.block_size"},
		{"dtype=fp8", "nixl", "sglang", ""},
		{sglang, "block=32", "", "kv.block_size"},
		{sglang, "block=32", "block=64", ""},
		{sglang + " block=1", "layout=a", "", "kv.layout"},
		{sglang + " block=1 tp=2", "", "dcp=2", "model.kv_heads model.mla"},
		{"sglang dtype=bf16 block=1", "", "", "kv.dtype_setting kv.transfer_backend kv.draft"},
		{hashed, "", "", ""},
		{hashed + " heads=2", "tp=4", "", "model.hybrid"},
		{hashed + " heads=2 hybrid", "tp=4", "", ""},
		{"nixl mla dtype=fp8 block=16 setting=fp8 version=1 path=p compute=bf16 draft=none", "hash=1", "", "kv.attention_backend"},
		{"nixl", "", "+skip_compat_hash", "kv.dtype kv.block_size kv.layout"},
		{"mooncake dtype=fp8 block=16", "layout=HND", "", "kv.layout"},
		{"ascend dtype=fp8 block=16", "", "", ""},
	} {
		if got := strings.Join(plan.New(specs(v.shared, v.producer, v.consumer)).Unchecked, " "); got != v.reasons {
			t.Errorf("%s: got %q, want %q", v.name(), got, v.reasons)
		}
	}
}

func TestARefusalIsAFailureOnlyIfNothingUnsaidCouldLiftIt(t *testing.T) {
	for _, v := range []struct{ shared, producer, consumer, settles string }{
		{"nixl heads=2", "tp=4", "", "hybrid=false"},
		{"nixl heads=2", "block=544", "block=272", "hybrid=false"},
		{"nixl", "pp=2", "", "version=0.33.0"},
		{"nixl", "pp=2", "", "+unequal_dcp"},
		{"nixl tp=2", "dcp=2", "", "mla=false"},
		{"mooncake heads=2", "tp=4", "", "version=0.20.0"},
		{"mooncake layers=8", "pp=4", "pp=2", "version=0.20.0"},
		{"ascend mla tp=2", "", "dcp=2", "version=0.23.0"},
	} {
		p, c := specs(v.shared, v.producer, v.consumer)
		if plan.Check(p, c) == nil || plan.Failures(p, c) != nil {
			t.Errorf("%+v: got the reasons %v and the failures %v, want only reasons", v, plan.Check(p, c), plan.Failures(p, c))
		}
		if plan.Failures(specs(v.shared+" "+v.settles, v.producer, v.consumer)) == nil {
			t.Errorf("%+v: no failure once it is settled", v)
		}
	}
	for _, v := range []pairingCase{
		{"", "nixl", "", ""},
		{"", "nixl", "sglang", "connector_mismatch"},
		{"nixl", "block=32", "block=16", "kv_mismatch"},
		{"sglang", "block=32", "block=64", "kv_mismatch"},
		{"sglang", "dtype=bf16", "dtype=bfloat16", ""},
		{"sglang", "setting=bf16", "setting=bfloat16", "kv_mismatch"},
		{"sglang layers=5 pp=2", "split=2,3", "", ""},
		{"sglang layers=5 pp=2", "split=2,3", "split=3,2", "pp_mismatch"},
	} {
		got := ""
		for _, failure := range plan.Failures(specs(v.shared, v.producer, v.consumer)) {
			got += failure.Code
		}
		if got != v.reasons {
			t.Errorf("%s: got %q, want %q", v.name(), got, v.reasons)
		}
	}
}

func TestEveryRankWithAPartOfItsOwnSends(t *testing.T) {
	for _, v := range []pairingCase{
		{"nixl heads=2 hybrid", "tp=4", "", "0>0 1>0 2>0 3>0"},
		{"nixl heads=2 hybrid", "tp=4", "tp=2", "0>0 1>0 2>1 3>1"},
		{"sglang mla layers=61", "pcp=8 +layer_split", "",
			"0>0[0,8) 0.1>0[8,16) 0.2>0[16,24) 0.3>0[24,32) 0.4>0[32,40) 0.5>0[40,47) 0.6>0[47,54) 0.7>0[54,61)"},
		{"sglang mla", "pcp=2 +layer_split", "", "0>0 0.1>0"},
	} {
		if got := formatLinks(plan.New(specs(v.shared, v.producer, v.consumer)).Links); got != v.reasons {
			t.Errorf("%s: got %s, want %s", v.name(), got, v.reasons)
		}
	}
}

func TestAPeerWithTheEnginesOwnIDIsRefusedWhereUpstreamAsserts(t *testing.T) {
	for connector, refused := range map[string]bool{"ascend": true, "ascend-layerwise": true, "nixl": true, "nixl-push": true, "mooncake": false} {
		p, c := summaries(connector+" role=both", "", "")
		if !plan.Between(p, c).Compatible || !plan.Between(p, p).Compatible {
			t.Errorf("%s: refused with two ids, or as its own peer", connector)
		}
		p.Replicas = c.Replicas
		if got := plan.Between(p, c); got.Compatible == refused || refused && got.Reasons[0].Code != plan.EngineIDConflict {
			t.Errorf("%s: got %+v", connector, got)
		}
	}
}

func TestConflictsAreWhatTwoLiveEnginesBothClaim(t *testing.T) {
	type s = *engine.Summary
	for name, test := range map[string]struct {
		change func(a, b s)
		want   string
	}{
		"nothing":               {func(_, _ s) {}, "[]"},
		"an engine id":          {func(a, b s) { b.Replicas[1].EngineID = a.Replicas[0].EngineID }, "[a, b each claim the engine id a_dp0]"},
		"one's own id twice":    {func(a, _ s) { a.Replicas[1].EngineID = a.Replicas[0].EngineID }, "[]"},
		"no ids":                {func(a, b s) { a.Replicas[0].EngineID, b.Replicas[0].EngineID = "", "" }, "[]"},
		"a bootstrap server":    {func(_, b s) { b.Bootstrap.Host = "A.example." }, "[a, b each claim the bootstrap a.example:8998]"},
		"a decode's bootstrap":  {func(a, b s) { b.Bootstrap, b.Role = a.Bootstrap, engine.Decode }, "[]"},
		"parts of one server":   {func(a, b s) { b.Bootstrap, b.Parallel.DPOffset = a.Bootstrap, 2 }, "[]"},
		"a port of a worker":    {func(_, b s) { b.Replicas[0].Host = "::ffff:192.0.2.10" }, "[a, b each claim the worker address 192.0.2.10:5600]"},
		"a down engine's claim": {func(a, b s) { b.Replicas, b.State = a.Replicas, engine.Down }, "[]"},
	} {
		a, b := summary("a", spec("role=prefill dp=2")), summary("b", spec("role=prefill dp=2"))
		b.Replicas[0].Host, b.Replicas[1].Host = "b.example", "b.example"
		test.change(a, b)
		if got := fmt.Sprint(plan.Conflicts([]s{b, a})); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}
