package plan_test

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// fleetOf takes engines such as "p0 tp=2", whose role is the name's first letter: p, d or b.
func fleetOf(engines ...string) (fleet []*engine.Summary) {
	for _, e := range engines {
		name, words, _ := strings.Cut(e, " ")
		role := map[byte]string{'p': "prefill", 'd': "decode", 'b': "both"}[name[0]]
		fleet = append(fleet, &engine.Summary{Name: name, State: engine.Ready, Spec: *spec("role=" + role + " " + words)})
	}
	return fleet
}

func formatPools(pools plan.Pools) string {
	var parts []string
	for _, p := range pools.Pools {
		parts = append(parts, fmt.Sprint(p.Prefill, p.Decode)+strings.Repeat("?", len(p.Warnings)))
	}
	slices.Sort(parts)
	for _, u := range pools.Unpaired {
		parts = append(parts, fmt.Sprintf("%s:%s:%s", u.Name, u.Reasons[0].Code, u.Against))
	}
	return strings.Join(parts, " ")
}

var poolCases = []struct{ name, engines, want string }{
	{"one pool of several layouts", "p0 tp=2, p1 tp=4 dp=2, d0, d1 tp=8", "[p0 p1] [d0 d1]"},
	{"a rollout begins", "p0 revision=a, d0 revision=a, p1 revision=b", "[p0] [d0] p1:model_mismatch:d0"},
	{"a rollout halfway", "p0 revision=a, d0 revision=a, p1 revision=b, d1 revision=b", "[p0] [d0] [p1] [d1]"},
	{"two models", "p0, d0, p1 name=é", "[p0] [d0] p1:no_partner:"},
	{"only decoders", "d0, d1 revision=b", "d0:no_partner: d1:no_partner:"},
	{"two fabrics", "p0 fabric=a, d0 fabric=a, p1 fabric=b, d1 fabric=b", "[p0] [d0] [p1] [d1]"},
	{"a fabric that one side does not give", "p0 fabric=a, d0", "[p0] [d0]"},
	{"an odd engine does not displace the many", "p0 tp=2, p1 tp=2, p2 tp=3, d0 tp=6, d1 tp=6, d2 tp=3",
		"[p0 p1 p2] [d0 d1] d2:tp_not_divisible:p0"},
	{"the reason is from its own revision", "p0, p1, d0, p2 revision=b dtype=x, d2 revision=b dtype=y",
		"[p0 p1] [d0] d2:kv_mismatch:p2 p2:kv_mismatch:d2"},
	{"both serves alone", "b0, b1 revision=b, d0", "[b0] [b0 d0] [b1] [b1]"},
	{"both that cannot be a consumer", "b0 pcp=2, d0 dtype=x, p0", "[p0] [d0] b0:consumer_pcp:b0"},
	{"an unsupported layout only warns", "p0 mooncake pcp=2, d0 mooncake", "[p0] [d0]?"},
	{"unknown layers only warn", "p0 pp=2, d0 pp=3", "[p0] [d0]?"},
	{"an unknown attention only warns", "p0 sglang tp=2, d0 sglang tp=2 dcp=2", "[p0] [d0]?"},
	{"a known one fails", "p0 sglang tp=2 mla=false, d0 sglang tp=2 dcp=2", "d0:dcp_mismatch:p0 p0:dcp_mismatch:d0"},
	{"a revision on one side only", "p0 revision=a, d0", "[p0] [d0]?"},
	{"main is no revision", "p0 revision=main, d0, p1, d1 revision=main", "[p0 p1] [d0 d1]"},
	{"a revision keeps two whole fleets apart", "p0 revision=a, d0 revision=a, p1, d1", "[p0] [d0] [p1] [d1]"},
	{"unless their weights are equal", "p0 revision=a weights=m:1, d0 revision=a weights=m:1, p1 weights=m:1, d1 weights=m:1",
		"[p0 p1] [d0 d1]??"},
	{"a canary of another revision leaves the rest together", "p0 revision=a, p1 revision=a, d0, d1, p2 revision=b, d2 revision=b",
		"[p0 p1] [d0 d1]? [p2] [d2]"},
	{"a canary of their revision joins them", "p0 revision=a, p1 revision=a, d0, d1, p2 revision=a, d2 revision=a",
		"[p0 p1 p2] [d0 d1 d2]?"},
	{"a canary of none joins them", "p0 revision=a, p1 revision=a, d0, d1, p2, d2", "[p0 p1 p2] [d0 d1 d2]?"},
	{"other weights are never a missing side", "p0 weights=m:1, d0 weights=m:1, p1 revision=b weights=m:2",
		"[p0] [d0] p1:model_mismatch:d0"},
	{"two weights under one name", "p0 weights=m:1, d0 weights=m:1, p1 weights=m:2, d1 weights=m:2", "[p0] [d0] [p1] [d1]"},
	{"weights that one side does not give", "p0 weights=m:1, p1, d0", "[p0 p1] [d0]"},
	{"two weights do not meet through a decode without", "p0 weights=m:1, p1 weights=m:2, d0", "[p0] [d0] p1:model_mismatch:p0"},
	{"nor through a prefill without", "p0, d0 weights=m:1, d1 weights=m:2", "[p0] [d0] d1:model_mismatch:d0"},
	{"nor through another method", "p0 weights=m:1, p1 weights=m:2, d0 weights=n:1", "[p0] [d0]? p1:model_mismatch:p0"},
	{"one revision vouches for two weights", "p0 revision=a weights=m:1, p1 revision=a weights=m:2, d0 revision=a", "[p0 p1] [d0]"},
	{"nor do two revisions meet", "p0 revision=a, p1 revision=b, d0", "[p0] [d0]? p1:model_mismatch:p0"},
	{"nor two dtypes", "p0 dtype=bf16, p1 dtype=fp8, p2 dtype=bfloat16, d0", "[p0 p2] [d0] p1:kv_mismatch:p0"},
	{"nor two layouts that are copied as they are", "p0 mooncake layout=HND, p1 mooncake layout=NHD, d0 mooncake",
		"[p0] [d0] p1:kv_mismatch:p0"},
	{"nor two such block sizes", "p0 mooncake block=16, p1 mooncake block=32, d0 mooncake", "[p0] [d0] p1:kv_mismatch:p0"},
	{"paths count only for NIXL", "p0 sglang path=a, p1 sglang path=b, d0 sglang path=c", "[p0 p1] [d0]"},
	{"NIXL divides by path", "p0 nixl path=a, d0 nixl path=a, p1 nixl path=b, d1 nixl path=b", "[p0] [d0] [p1] [d1]"},
	{"unless the hashes agree", "p0 nixl path=a hash=h, d0 nixl path=b hash=h", "[p0] [d0]"},
	{"or the decode checks none", "p0 nixl path=a hash=g, d0 nixl path=b hash=h +skip_compat_hash", "[p0] [d0]"},
	{"two fabrics may meet", "p0 fabric=a, p1 fabric=b, d0", "[p0 p1] [d0]"},
	{"a context length only warns", "p0 sglang context=4096, d0 sglang context=8192", "[p0] [d0]?"},
	{"a decode that permutes takes one layout", "p0 nixl layout=HND, p1 nixl layout=NHD, d0 nixl layout=NHD +permute_local_kv",
		"[p0] [d0] p1:kv_mismatch:p0"},
	{"and does not join prefills of two",
		"p0 nixl layout=HND, p1 nixl layout=HND, p2 nixl layout=NHD, p3 nixl layout=NHD, " +
			"d0 nixl, d1 nixl, d2 nixl layout=NHD +permute_local_kv",
		"[p0 p1 p2 p3] [d0 d1] d2:kv_mismatch:p0"},
	{"but MLA is never permuted", "p0 nixl mla layout=HND, p1 nixl mla layout=NHD, d0 nixl layout=NHD +permute_local_kv", "[p0 p1] [d0]"},
	{"a decode on a CPU converts for one backend",
		"p0 nixl attention=CPU_ATTN, p1 nixl attention=FLASH_ATTN, d0 nixl attention=CPU_ATTN +skip_compat_hash", "[p0] [d0] p1:kv_mismatch:p0"},
	{"every field is in the id", "p0 layers=4 heads=2 mla=false dtype=x block=16 layout=HND hash=h fabric=f " +
		"hybrid=false setting=s backend=b version=v path=p compute=c attention=a draft=d " +
		"weights=m:1 context=9 drafter=e manager=false window=w mode=request pp=2 split=1,3 tp=2 pcp=2 dcp=2 +a +b, d0 tp=4 dcp=2", "[p0] [d0]"},
}

func TestPools(t *testing.T) {
	for _, c := range poolCases {
		if got := formatPools(plan.NewPools(fleetOf(strings.Split(c.engines, ", ")...))); got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}

// randomFleet has few values for each field, so that specs pair often, and not transitively.
func randomFleet(r *rand.Rand, tag, shared string) []*engine.Summary {
	pick := func(choices string) string {
		options := strings.Fields(choices)
		return strings.Trim(options[r.IntN(len(options))], "_")
	}
	shared += " " + pick("generic nixl mooncake sglang ascend")
	var engines []string
	for i := range r.IntN(14) {
		engines = append(engines, fmt.Sprint(pick("p p p d d d b"), tag, i, " ", shared, " ", pick("revision=b _ _ _ _"), " ",
			pick("tp=2 tp=3 tp=6 _"), " ", pick("weights=m:1 weights=m:2 weights=n:1 _ _ _ _ _"), " ",
			pick("layout=HND layout=NHD _ _"), " ", pick("+permute_local_kv _"), " ",
			pick("path=a path=b _ _ _"), " ", pick("hash=a hash=b _ _ _ _"), " ", pick("+skip_compat_hash _ _ _ _ _"), " ",
			pick("dtype=x dtype=y _ _ _"), " ", pick("block=16 block=32 _ _"), " ", pick("pcp=2 pp=2 pp=3 _ _ _ _ _ _ _")))
	}
	fleet := fleetOf(engines...)
	for _, e := range fleet {
		e.State = engine.State(pick("draining ready ready ready ready ready ready ready"))
	}
	return fleet
}

func checkFleets(t *testing.T, property func(*rapid.T, *rand.Rand, []*engine.Summary)) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		r := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		for range 4 {
			property(t, r, randomFleet(r, "", ""))
		}
	})
}

func TestEveryPrefillOfAPoolPairsWithEveryDecodeAndNobodyIsLeftOutNeedlessly(t *testing.T) {
	checkFleets(t, func(t *rapid.T, _ *rand.Rand, fleet []*engine.Summary) {
		byName, places, ids := map[string]*engine.Summary{}, map[string]int{}, map[string]bool{}
		for _, e := range fleet {
			byName[e.Name] = e
		}
		works := func(names []string) bool {
			paired := false
			for _, p := range names {
				for _, d := range names {
					if byName[p].Role.Produces() && byName[d].Role.Consumes() {
						paired = true
						if plan.Judge(&byName[p].Spec, &byName[d].Spec).Outcome() == plan.Fails {
							return false
						}
					}
				}
			}
			return paired
		}
		pools := plan.NewPools(fleet)
		for _, pool := range pools.Pools {
			members := slices.Compact(slices.Sorted(slices.Values(slices.Concat(pool.Prefill, pool.Decode))))
			if !works(members) || ids[pool.ID] || pool.Size() != len(members) {
				t.Fatalf("a wrong pool: %+v", pool)
			}
			ids[pool.ID] = true
			for _, name := range members {
				places[name]++
			}
			for _, u := range pools.Unpaired {
				var specs []*engine.Spec
				for _, name := range members {
					specs = append(specs, &byName[name].Spec)
				}
				left := &byName[u.Name].Spec
				_, clash := plan.Clash(left, specs)
				unproven := slices.ContainsFunc(specs, func(s *engine.Spec) bool { return plan.Unproven(left, s) })
				failsWithItsOwn := u.Against != "" && byName[u.Against].Model.Revision == u.Revision
				if clash == nil && (!unproven || !failsWithItsOwn) && works(append(members, u.Name)) {
					t.Fatalf("%s could be in %+v", u.Name, pool)
				}
			}
		}
		for _, u := range pools.Unpaired {
			places[u.Name]++
			if len(u.Reasons) == 0 || slices.ContainsFunc(pools.Unpaired, func(other plan.Unpaired) bool { return works([]string{u.Name, other.Name}) }) {
				t.Fatalf("%+v has no reason, or a partner", u)
			}
		}
		for _, e := range fleet {
			if (places[e.Name] == 1) != (e.State == engine.Ready) || places[e.Name] > 1 {
				t.Fatalf("%s, which is %s, is listed %d times", e.Name, e.State, places[e.Name])
			}
		}
	})
}

func TestOrderAndUnrelatedChangesDoNotReshufflePools(t *testing.T) {
	checkFleets(t, func(t *rapid.T, r *rand.Rand, fleet []*engine.Summary) {
		want := plan.NewPools(fleet)
		r.Shuffle(len(fleet), func(i, j int) { fleet[i], fleet[j] = fleet[j], fleet[i] })
		for _, e := range fleet {
			e.Generation, e.Endpoint, e.Parallel.DP, e.Labels = r.Int64(), "http://elsewhere", 1+r.IntN(8), map[string]string{"a": e.Name}
		}
		if diff := cmp.Diff(want, plan.NewPools(fleet)); diff != "" {
			t.Fatal(diff)
		}
		otherRevision := randomFleet(r, "r", "")
		for _, e := range otherRevision {
			e.Model.Revision = "unrelated"
		}
		for _, e := range fleet { // An engine without a revision could be the side that another lacks.
			e.Model.Revision += "-given"
		}
		want = plan.NewPools(fleet)
		got := plan.NewPools(slices.Concat(randomFleet(r, "m", "name=unrelated"), fleet, otherRevision)).Pools
		got = slices.DeleteFunc(got, func(p plan.Pool) bool { return p.Model == "unrelated" || p.Revision == "unrelated" })
		if diff := cmp.Diff(want.Pools, got); diff != "" {
			t.Fatal(diff)
		}
	})
}

func TestNoPoolHasTwoValuesOfWhatDecidesTheMeaningOfKV(t *testing.T) {
	checkFleets(t, func(t *rapid.T, _ *rand.Rand, fleet []*engine.Summary) {
		for _, pool := range plan.NewPools(fleet).Pools {
			members := slices.DeleteFunc(slices.Clone(fleet), func(e *engine.Summary) bool {
				return !slices.Contains(pool.Prefill, e.Name) && !slices.Contains(pool.Decode, e.Name)
			})
			for _, a := range members {
				for _, b := range members {
					vouched := a.Model.Revision != "" && a.Model.Revision == b.Model.Revision
					permuted := a.Connector == engine.NIXL && slices.ContainsFunc(members, func(d *engine.Summary) bool {
						return d.Role.Consumes() && d.KV.Layout == "NHD" && slices.Contains(d.Features, "permute_local_kv")
					})
					if a.KV.DType == "x" && b.KV.DType == "y" || a.Model.Weights == "m:1" && b.Model.Weights == "m:2" && !vouched ||
						permuted && a.Role.Produces() && b.Role.Produces() && a.KV.Layout == "HND" && b.KV.Layout == "NHD" {
						t.Fatalf("%+v and %+v share a pool", a.Spec, b.Spec)
					}
				}
			}
		}
	})
}

// The id is one that a release gave, so labels and scripts may hold it.
func TestAPoolKeepsItsIDAcrossReleases(t *testing.T) {
	fleet := fleetOf("p0 layers=4 heads=2 mla=false dtype=x block=16 layout=HND hash=h fabric=f hybrid=false setting=s backend=b "+
		"version=v path=p compute=c attention=a draft=d pp=2 split=1,3 tp=2 pcp=2 dcp=2 +a +b", "d0 tp=4 dcp=2")
	if got := plan.NewPools(fleet).Pools[0].ID; got != "11f5810b94df" {
		t.Errorf("got %s", got)
	}
}

func TestAPoolKeepsItsIDWhileItScales(t *testing.T) {
	before := plan.NewPools(fleetOf("p0 tp=2", "p1 tp=4", "d0"))
	after := plan.NewPools(fleetOf("p5 tp=2", "p6 tp=4", "p7 tp=4", "d1 tp=8", "d2 tp=2"))
	if before.Pools[0].ID != after.Pools[0].ID {
		t.Errorf("%+v became %+v", before, after)
	}
}

// A field that the key lacks would put engines that differ in it into one group.
func TestEveryFieldOfTheModelAndTheKVTellsSpecsApart(t *testing.T) {
	id := func(fleet []*engine.Summary) string { return plan.NewPools(fleet).Pools[0].ID }
	for _, part := range []string{"Model", "KV"} {
		for i := range reflect.ValueOf(engine.Spec{}).FieldByName(part).NumField() {
			fleet := fleetOf("b0")
			switch field := reflect.ValueOf(&fleet[0].Spec).Elem().FieldByName(part).Field(i); field.Kind() {
			case reflect.String:
				field.SetString("x")
			case reflect.Int:
				field.SetInt(2)
			default:
				field.Set(reflect.New(field.Type().Elem()))
			}
			if id(fleet) == id(fleetOf("b0")) {
				t.Errorf("field %d of %s is not in the key", i, part)
			}
		}
	}
}

func TestSharedPoolVectorsAreCurrent(t *testing.T) {
	type member struct {
		Name  string       `json:"name"`
		State engine.State `json:"state"`
		engine.Spec
	}
	type vector struct {
		Name    string   `json:"name"`
		Engines []member `json:"engines"`
		plan.Pools
	}
	var vectors []vector
	add := func(name string, fleet []*engine.Summary) {
		v := vector{name, []member{}, plan.NewPools(fleet)}
		for _, e := range fleet {
			v.Engines = append(v.Engines, member{e.Name, e.State, e.Spec})
		}
		vectors = append(vectors, v)
	}
	for _, c := range poolCases {
		add(c.name, fleetOf(strings.Split(c.engines, ", ")...))
	}
	r := rand.New(rand.NewPCG(1, 1))
	for i := range 40 {
		add(fmt.Sprint("random ", i), randomFleet(r, "", ""))
	}
	checkGolden(t, "pools.jsonl", vectors)
}

// Four specs in two pools, whatever the number of engines. The baseline checks each pair of engines.
func BenchmarkPools(b *testing.B) {
	for _, size := range []int{8, 8192} {
		var engines []string
		for i := range size {
			engines = append(engines, fmt.Sprintf("%c%04d nixl tp=8 layers=61 heads=8 dtype=bfloat16 block=16 revision=%d", "pd"[i%2], i, i/2%2))
		}
		fleet := fleetOf(engines...)
		b.Run(fmt.Sprint("engines=", size), func(b *testing.B) {
			for b.Loop() {
				plan.NewPools(fleet)
			}
		})
		b.Run(fmt.Sprint("every-pair/engines=", size), func(b *testing.B) {
			for b.Loop() {
				for p := 0; p < size; p += 2 {
					for d := 1; d < size; d += 2 {
						if fleet[p].Model.Revision == fleet[d].Model.Revision {
							plan.CanPair(&fleet[p].Spec, &fleet[d].Spec)
						}
					}
				}
			}
		})
	}
}

// Each pair of engines has a value of its own in one field. The baseline has as many engines, all alike.
func BenchmarkPoolsOfDistinctSpecs(b *testing.B) {
	for _, size := range []int{600, 6000} {
		for _, words := range []string{"nixl", "nixl fabric=#", "nixl path=#", "sglang path=#", "nixl weights=m:#", "nixl revision=#"} {
			var engines []string
			for i := range size {
				own := strings.ReplaceAll(words, "#", fmt.Sprint(i/2))
				engines = append(engines, fmt.Sprintf("%c%04d tp=8 layers=61 heads=8 dtype=bfloat16 block=16 %s", "pd"[i%2], i, own))
			}
			fleet := fleetOf(engines...)
			b.Run(fmt.Sprintf("engines=%d/%s", size, words), func(b *testing.B) {
				for b.Loop() {
					plan.NewPools(fleet)
				}
			})
		}
	}
}
