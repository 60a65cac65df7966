package plan_test

import (
	"errors"
	"fmt"
	"reflect"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

func TestWorkersAreLinkedAsDocumented(t *testing.T) {
	for _, test := range []struct{ name, shared, producer, consumer, want string }{
		{"one PCP rank per shard", "nixl dcp=2", "pcp=2", "tp=2", "0>0 0.1>1"},
		{"shards across TP and PCP", "nixl dcp=4", "tp=2 pcp=2", "tp=4", "0>0 0.1>1 1>2 1.1>3"},
		{"the same with known heads", "heads=8 dcp=4", "tp=2 pcp=2", "tp=4", "0>0 0.1>1 1>2 1.1>3"},
		{"the same with MLA", "nixl mla dcp=4", "tp=2 pcp=2", "tp=4", "0>0 0.1>1 1>2 1.1>3"},
		{"replicated PCP ranks have no link", "nixl", "tp=2 pcp=2", "tp=2", "0>0 1>1"},
		{"nor have those beyond the shards", "nixl dcp=2", "pcp=4", "tp=2", "0>0 0.1>1"},
		{"a shard from the DCP group", "mla dcp=2", "tp=2", "tp=4", "0>0 1>1 0>2 1>3"},
		{"spare shards and copies are notified", "mla dcp=2", "tp=8", "tp=2", "0>0 1~0 2~0 3~0 4~1 5>1 6~1 7~1"},
		{"the lowest copy of each head transfers", "heads=2", "tp=4", "", "0>0 1~0 2>0 3~0"},
		{"unknown heads are taken to differ", "", "tp=2", "", "0>0 1>0"},
		{"the model may be described by one side", "", "tp=2", "mla layers=3", "0>0[0,3) 1~0[0,3)"},

		{"stages overlap", "layers=7", "pp=3", "pp=2", "0>0[0,2) 1:0>0[2,4) 1:0>1:0[4,5) 2:0>1:0[5,7)"},
		{"a split gives the layer count", "pp=2", "split=1,3", "", "0>0[0,1) 1:0>0[1,2) 1:0>1:0[2,4)"},
		{"equal stages without a count", "pp=2", "", "", "0>0 1:0>1:0"},
		{"one stage without a count", "nixl-push", "pp=2", "", "0>0 1:0>0"},
		{"mooncake asks stages that share nothing", "mooncake +unequal_pp layers=6", "pp=3", "pp=2",
			"0>0[0,2) 1:0>0[2,3) 2:0~0 0~1:0 1:0>1:0[3,4) 2:0>1:0[4,6)"},

		{"ascend links every candidate", "ascend mla", "tp=4", "tp=2", "0>0 1~0 2~0 3~0 0~1 1>1 2~1 3~1"},
		{"ascend picks nothing at equal sizes", "ascend mla tp=2", "", "", "0>0 1>1"},
		{"ascend shards by PCP and DCP", "ascend mla", "tp=4 pcp=2 dcp=2", "tp=2 dcp=2", "0>0 0.1>0 2~0 2.1~0 3~0 3.1~0 1>1 1.1>1"},
		{"layerwise keeps copies apart", "ascend-layerwise mla", "tp=4", "tp=2", "0>0 2~0 1>1 3~1"},

		{"sglang's first CP rank sends", "sglang", "pcp=2", "", "0>0 0.1~0"},
		{"or all of them", "sglang +all_cp_ranks", "pcp=2", "", "0>0 0.1>0"},
		{"sglang shards MLA over TP", "sglang mla tp=2", "+kv_sharding", "", "0>0 1>0 0>1 1>1"},
	} {
		got := plan.New(specs(test.shared, test.producer, test.consumer))
		if formatLinks(got.Links) != test.want {
			t.Errorf("%s: got %s %v, want %s", test.name, formatLinks(got.Links), got.Reasons, test.want)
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

func TestAPlansJSONHasEmptyListsAndShowsCandidates(t *testing.T) {
	checkJSON(t, "an incompatible plan", plan.New(specs("", "", "pcp=2")), `{"verdict": "fails", "compatible": false, "links": [],
		"doubts": [], "unchecked": ["kv.dtype"], "reasons": [
		{"code": "consumer_pcp", "detail": "parallel.pcp is 1 on the producer and 2 on the consumer: a consumer must have 1"}]}`)

	const first, second = `{"dp": 0, "pp": 0, "tp": 0, "pcp": 0}`, `{"dp": 0, "pp": 0, "tp": 1, "pcp": 0}`
	p, c := specs("ascend mla layers=61", "tp=2", "")
	checkJSON(t, "a plan with a choice", plan.New(p, c), fmt.Sprintf(`{"verdict": "pairs", "compatible": true, "reasons": [],
		"doubts": [], "unchecked": ["kv.dtype", "kv.block_size"], "links": [
		{"producer": %[1]s, "consumer": %[1]s, "action": "transfer", "layers": [0, 61], "per_request": true, "candidates": [%[1]s, %[2]s]},
		{"producer": %[2]s, "consumer": %[1]s, "action": "notify", "layers": [0, 61], "per_request": true}]}`, first, second))
}

func TestAShareIgnoresTheAskersDPRank(t *testing.T) {
	p, c := specs("layers=4", "dp=2 tp=2", "dp=4 tp=4")
	got, err := plan.Share(p, c, plan.Consumer, engine.Rank{DP: 3, TP: 3})
	want := []plan.Peer{{Rank: engine.Rank{TP: 1}, Duty: plan.Duty{Action: "transfer", Layers: [2]int{0, 4}, Links: 2}}}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v, want %+v", got, err, want)
	}
}

func TestAShareRefusesBadRanksAndIncompatiblePairs(t *testing.T) {
	p, c := specs("", "tp=4", "tp=2")
	for _, test := range []struct {
		asker plan.Side
		rank  engine.Rank
	}{
		{plan.Consumer, engine.Rank{TP: 2}}, {plan.Producer, engine.Rank{TP: 4}}, {plan.Producer, engine.Rank{PP: -1}},
		{plan.Consumer, engine.Rank{PCP: 1}}, {plan.Consumer, engine.Rank{DP: 1}}, {"router", engine.Rank{}},
	} {
		if _, err := plan.Share(p, c, test.asker, test.rank); engine.CodeOf(err) != engine.CodeInvalid {
			t.Errorf("the %s %s: got %v", test.asker, test.rank, err)
		}
	}
	_, err := plan.Share(c, p, plan.Consumer, engine.Rank{})
	if e, ok := errors.AsType[*engine.Error](err); !ok || e.Code != engine.CodeIncompatible || !reflect.DeepEqual(e.Reasons, plan.Judge(c, p).Fails) {
		t.Errorf("with the roles swapped: got %#v", err)
	}
}

func TestAHugePlanIsCutButItsSharesAreWhole(t *testing.T) {
	p, c := specs("nixl mla +unequal_dcp tp=4096", "dcp=4096", "")
	if got := plan.New(p, c); !got.Compatible || !got.Truncated || len(got.Links) != 65536 {
		t.Errorf("got %d links, compatible %v, truncated %v", len(got.Links), got.Compatible, got.Truncated)
	}
	if got, err := plan.Share(p, c, plan.Consumer, engine.Rank{TP: 4095}); err != nil || len(got) != 4096 || got[0].Links != 4096 {
		t.Errorf("got %d peers, %v", len(got), err)
	}
	if got := plan.New(specs("nixl mla +unequal_dcp tp=256", "dcp=256", "")); got.Truncated || len(got.Links) != 65536 {
		t.Errorf("a plan that just fits has %d links, truncated %v", len(got.Links), got.Truncated)
	}
}

// BenchmarkShare asks for a share of one peer. In each shape, compare the two sizes.
func BenchmarkShare(b *testing.B) {
	for _, shape := range []struct {
		name, shared, producer, consumer string
		asker                            plan.Side
	}{
		{"tp", "nixl tp=%d", "", "", plan.Consumer},
		{"tp-producer", "nixl-push tp=%d", "", "", plan.Producer},
		{"fan-out", "nixl tp=%d", "tp=1", "", plan.Consumer},
		{"fan-in", "mla tp=%d", "", "tp=1", plan.Producer},
		{"dcp", "nixl mla tp=%[1]d dcp=%[1]d", "", "", plan.Consumer},
		{"pcp", "nixl mla pcp=%[1]d tp=%[1]d dcp=%[1]d", "tp=1", "pcp=1", plan.Consumer},
		{"pp", "layers=8192 pp=%d", "", "", plan.Consumer},
		{"ascend", "ascend mla tp=%[1]d dcp=%[1]d", "", "", plan.Consumer},
	} {
		for _, workers := range []int{8, 4096} {
			b.Run(fmt.Sprintf("%s/workers=%d", shape.name, workers), func(b *testing.B) {
				p, c := specs(fmt.Sprintf(shape.shared, workers), shape.producer, shape.consumer)
				b.ReportAllocs()
				for b.Loop() {
					if peers, err := plan.Share(p, c, shape.asker, engine.Rank{}); err != nil || len(peers) != 1 {
						b.Fatalf("got %d peers, %v", len(peers), err)
					}
				}
			})
		}
	}
}

func BenchmarkJudge(b *testing.B) {
	p, c := specs("nixl layers=36 heads=8 dtype=bfloat16 block=16 layout=HND", "tp=4", "tp=8")
	b.ReportAllocs()
	for b.Loop() {
		if v := plan.Judge(p, c); v.Outcome() != plan.Pairs {
			b.Fatal(v)
		}
	}
}
