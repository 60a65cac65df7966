package plan_test

import (
	"flag"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// TestMain makes the property tests repeatable. The same flags on the command line win.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "1000", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

func pick[T any](t *rapid.T, label string, options ...T) T {
	return rapid.SampledFrom(options).Draw(t, label)
}

func divisors(n int) (all []int) {
	for d := 1; d <= n; d++ {
		if n%d == 0 {
			all = append(all, d)
		}
	}
	return all
}

// drawPair draws two registrable specs, with a bias towards pairs that work.
func drawPair(t *rapid.T, connector engine.Connector) (p, c *engine.Spec) {
	model := pick(t, "model", "mla", "heads=2", "heads=1", "heads=4", "mla heads=16", "heads=12", "")
	features := pick(t, "features", "", "+unequal_dcp +replicated_heads +unequal_pp +pipeline_pull +all_cp_ranks", "+kv_sharding",
		"+pcp_replicas", "+layer_split", "version=0.36.0", "version=9.0.0 mode=layerwise")
	tp := pick(t, "producer tp", 4, 2, 8, 1, 6, 12, 3)
	consumerTP := pick(t, "consumer tp", append(divisors(tp), 2*tp, 3*tp)...)
	pcp, dcp, consumerDCP := 1, 1, 1
	if pick(t, "context parallel", true, false) {
		pcp = pick(t, "pcp", 1, 2, 3, 4)
		if model != "" { // Which ranks share a head is otherwise unknown.
			dcp = pick(t, "dcp", divisors(tp*pcp)...)
			consumerDCP = dcp
			if consumerTP%dcp != 0 || pick(t, "another dcp", false, true) {
				consumerDCP = pick(t, "consumer dcp", divisors(consumerTP)...)
			}
		}
	}
	layers := pick(t, "layers", 0, 5)
	pipeline := func(label string) string {
		if layers == 0 {
			return pick(t, label, "", "", "pp=2", "pp=3")
		}
		return pick(t, label, "", "", "pp=2", "pp=3", "pp=4", "pp=2 split=1,4", "pp=3 split=3,1,1")
	}
	return specs(fmt.Sprintf("%s %s %s layers=%d", connector, model, features, layers),
		fmt.Sprintf("tp=%d pcp=%d dcp=%d block=%d %s", tp, pcp, dcp, pick(t, "producer block", 1, 1, 1, 2), pipeline("producer pp")),
		fmt.Sprintf("tp=%d dcp=%d block=%d %s", consumerTP, consumerDCP, pick(t, "consumer block", 1, 1, 1, 2), pipeline("consumer pp")))
}

// checkViews compares the share of every rank of both sides with the whole plan.
func checkViews(t rapid.TB, p, c *engine.Spec, links []plan.Link) {
	type end struct {
		side plan.Side
		rank engine.Rank
	}
	count, want := map[end]int{}, map[end][]plan.Peer{}
	for _, l := range links {
		count[end{plan.Producer, l.Producer}]++
		count[end{plan.Consumer, l.Consumer}]++
	}
	for _, l := range links {
		ends := [2]end{{plan.Producer, l.Producer}, {plan.Consumer, l.Consumer}}
		for i, own := range ends {
			peer := ends[1-i]
			want[own] = append(want[own], plan.Peer{Rank: peer.rank, Duty: plan.Duty{
				Action: l.Action, Layers: l.Layers, Links: count[peer], PerRequest: l.PerRequest, Candidates: l.Candidates,
			}})
		}
	}
	sizes := map[plan.Side]engine.Parallel{plan.Producer: p.Parallel.WithDefaults(), plan.Consumer: c.Parallel.WithDefaults()}
	for asker, other := range map[plan.Side]plan.Side{plan.Producer: plan.Consumer, plan.Consumer: plan.Producer} {
		for i := range sizes[asker].Size() {
			rank := sizes[asker].RankAt(i)
			got, err := plan.Share(p, c, asker, rank)
			if want := append([]plan.Peer{}, want[end{asker, rank}]...); err != nil || !reflect.DeepEqual(got, want) {
				t.Fatalf("the %s %s gets %+v, %v; the plan has %+v", asker, rank, got, err, want)
			}
			for j := 1; j < len(got); j++ {
				if sizes[other].Index(got[j-1].Rank) >= sizes[other].Index(got[j].Rank) {
					t.Fatalf("the %s %s gets peers out of order, or twice: %+v", asker, rank, got)
				}
			}
		}
	}
}

func TestAcceptedPlansDeliverEachPieceOnceAndBothViewsAgree(t *testing.T) {
	for _, connector := range engine.Connectors() {
		t.Run(string(connector), func(t *testing.T) {
			t.Parallel()
			accepted := 0
			rapid.Check(t, func(t *rapid.T) {
				p, c := drawPair(t, connector)
				if !registrable(p) || !registrable(c) {
					t.Fatalf("drew %+v and %+v, which cannot register", p, c)
				}
				if slices.Contains(p.Features, "layer_split") {
					p.Model.Layers, c.Model.Layers = 5, 5 // The model needs to know which CP rank holds which.
				}
				got := plan.New(p, c)
				if !got.Compatible {
					return
				}
				accepted++
				if err := checkDelivery(p, c, got.Links); err != nil {
					t.Fatalf("%v\n%s", err, formatLinks(got.Links))
				}
				checkViews(t, p, c, got.Links)
			})
			t.Logf("%d plans accepted", accepted)
			if accepted < 10 {
				t.Errorf("only %d plans were accepted, which proves little", accepted)
			}
		})
	}
}

func TestTheModelCatchesPlantedFaults(t *testing.T) {
	p, c := specs("heads=2 layers=2 block=1", "tp=4", "")
	for fault, plant := range map[string]func([]plan.Link) []plan.Link{
		"twice":             func(l []plan.Link) []plan.Link { l[1].Action = plan.ActionTransfer; return l },
		"never gets":        func(l []plan.Link) []plan.Link { l[2].Action = plan.ActionNotify; return l },
		"has no link":       func(l []plan.Link) []plan.Link { return l[:3] },
		"carries the layer": func(l []plan.Link) []plan.Link { l[0].Layers[1] = 1; return l },
		"does not register": func(l []plan.Link) []plan.Link { l[0].Producer.PCP = 1; return l },
		"candidate":         func(l []plan.Link) []plan.Link { l[0].Candidates = []engine.Rank{{TP: 2}}; return l },
	} {
		if err := checkDelivery(p, c, plant(plan.New(p, c).Links)); err == nil || !strings.Contains(err.Error(), fault) {
			t.Errorf("planted %q, got %v", fault, err)
		}
	}
}

// equalDCPReference follows the documented rule step by step, for MLA.
func equalDCPReference(tp, pcp, dcp, consumerTP int) (links []plan.Link) {
	linked := map[engine.Rank]bool{}
	for d := range consumerTP {
		first := d * tp / consumerTP
		var holders []engine.Rank
		for mapped := first; mapped < first+max(1, tp/consumerTP); mapped++ {
			for cp := range min(pcp, dcp) {
				if (mapped*pcp+cp)%dcp == d%dcp {
					holders = append(holders, engine.Rank{TP: mapped, PCP: cp})
				}
			}
		}
		if holders == nil {
			inGroup := first*pcp/dcp*dcp + d%dcp
			holders = []engine.Rank{{TP: inGroup / pcp, PCP: inGroup % pcp}}
		}
		action := plan.ActionTransfer
		for _, h := range holders {
			links = append(links, plan.Link{Producer: h, Consumer: engine.Rank{TP: d}, Action: action})
			linked[h], action = true, plan.ActionNotify
		}
	}
	for i := range tp * pcp {
		if r := (engine.Rank{TP: i / pcp, PCP: i % pcp}); r.PCP < dcp && !linked[r] {
			links = append(links, plan.Link{Producer: r, Consumer: engine.Rank{TP: r.TP * consumerTP / tp}, Action: plan.ActionNotify})
		}
	}
	order := func(l plan.Link) int { return (l.Consumer.TP*tp+l.Producer.TP)*pcp + l.Producer.PCP }
	slices.SortFunc(links, func(a, b plan.Link) int { return order(a) - order(b) })
	return links
}

func TestEqualDCPFollowsItsRuleAtEverySmallSize(t *testing.T) {
	t.Parallel()
	for tp := 1; tp <= 12; tp++ {
		for pcp := 1; pcp <= 5; pcp++ {
			for _, consumerTP := range append(divisors(tp), 2*tp, 3*tp, 4*tp) {
				for _, dcp := range divisors(tp * pcp) {
					if consumerTP%dcp != 0 {
						continue
					}
					p, c := specs(fmt.Sprintf("mla dcp=%d", dcp), fmt.Sprintf("tp=%d pcp=%d", tp, pcp), fmt.Sprintf("tp=%d", consumerTP))
					links := plan.New(p, c).Links
					if got, want := formatLinks(links), formatLinks(equalDCPReference(tp, pcp, dcp, consumerTP)); got != want {
						t.Fatalf("%+v to %+v:\ngot  %s\nwant %s", p.Parallel, c.Parallel, got, want)
					}
					checkViews(t, p, c, links)
				}
			}
		}
	}
}

// Unlike drawPair, this draws each side alone and up to the registry's limits.
func TestNoRegistrableSpecsPanic(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		side := rapid.Custom(func(t *rapid.T) *engine.Spec {
			tp, pcp := pick(t, "tp", 1, 2, 3, 8, 12, 64, 4096), pick(t, "pcp", 1, 1, 2, 3, 64)
			return spec(fmt.Sprintf("role=both tp=%d pcp=%d dcp=%d %s %s %s %s", tp, pcp, pick(t, "dcp", 0, 0, tp, pcp, 2),
				pick(t, "stages", "", "", "pp=2", "pp=4096", "layers=1", "pp=3 layers=1048576", "pp=2 split=1048576,1", "pp=1 split=1"),
				pick(t, "heads", "", "mla", "mla=false", "heads=1", "heads=7", "heads=1048576", "hybrid heads=2"),
				pick(t, "block", "", "block=1", "block=48", "block=1048576"),
				pick(t, "features", "", "+unequal_dcp +unequal_pp +replicated_heads +all_cp_ranks", "+kv_sharding",
					"+pcp_replicas +layer_split +kv_sharding_any_model")))
		})
		p, c := side.Draw(t, "producer"), side.Draw(t, "consumer")
		if !registrable(p) || !registrable(c) {
			return
		}
		for _, connector := range engine.Connectors() {
			p.Connector, c.Connector = connector, connector
			compatible := plan.New(p, c).Compatible
			for asker, s := range map[plan.Side]*engine.Spec{plan.Producer: p, plan.Consumer: c} {
				size := s.Parallel.WithDefaults()
				if _, err := plan.Share(p, c, asker, size.RankAt(size.Size()-1)); (err == nil) != compatible {
					t.Fatalf("%s: compatible is %v, and the %s's share gives %v", connector, compatible, asker, err)
				}
			}
		}
	})
}
