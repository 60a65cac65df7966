package main

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/plan"
)

// routable publishes an engine that llm-d's file can hold. Its name starts with its role, p or d.
func (sh *shell) routable(name string, change func(*engine.Spec)) {
	sh.Helper()
	role := map[byte]engine.Role{'p': engine.Prefill, 'd': engine.Decode}[name[0]]
	endpoint := "http://" + testkit.Address(testkit.FreePort(sh.T))
	sh.publish(name, role, 1, name+".example", func(r *engine.Registration) {
		r.Endpoint = endpoint
		change(&r.Spec)
	})
}

func asModel(m engine.Model) func(*engine.Spec) {
	return func(s *engine.Spec) {
		s.Model.Revision, s.Model.Weights, s.Model.ContextLength = m.Revision, m.Weights, m.ContextLength
	}
}

// runningFeed is a real feed of llm-d's file, which dials no engine.
type runningFeed struct {
	*job
	file string
}

func (sh *shell) feed(flags ...string) runningFeed {
	file := filepath.Join(sh.TempDir(), "endpoints.yaml")
	return runningFeed{sh.start("", append([]string{"feed", "llm-d", file, "--on-expiry", "remove"}, flags...)...), file}
}

// awaitPools waits until the file has these names under each pool label. Without labels, all are under "".
func (f runningFeed) awaitPools(want map[string]string) {
	f.t.Helper()
	testkit.Eventually(f.t, fmt.Sprint("the feed's file has ", want), func() bool {
		var file struct {
			Endpoints []struct {
				Name   string
				Labels map[string]string
			}
		}
		text, _ := os.ReadFile(f.file)
		testkit.Check(f.t, yaml.Unmarshal(text, &file))
		got := map[string]string{}
		for _, e := range file.Endpoints {
			pool := e.Labels["kvregistry_pool"]
			got[pool] = sortedWords(append(strings.Fields(got[pool]), e.Name))
		}
		return maps.Equal(got, want)
	})
}

func sortedWords(words []string) string {
	return strings.Join(slices.Sorted(slices.Values(words)), " ")
}

// pools returns the members of each of the registry's pools by id, and checks that they are the wanted ones.
func (sh *shell) pools(want ...string) map[string]string {
	sh.Helper()
	var pools plan.Pools
	sh.run(0, "pools", "-o", "json").decode(&pools)
	byID := map[string]string{}
	for _, pool := range pools.Pools {
		byID[pool.ID] = sortedWords(slices.Concat(pool.Prefill, pool.Decode))
	}
	if got := slices.Sorted(maps.Values(byID)); !slices.Equal(got, want) {
		sh.Fatalf("the pools are %q, want %q", got, want)
	}
	return byID
}

// checkServes asks every part whether the doubtful pair p and d serves, and whether it shows the doubt.
func (sh *shell) checkServes(doubt string) {
	sh.Helper()
	sh.feed().awaitPools(map[string]string{"": "d p"})
	sh.feed("--pairing", "label").awaitPools(sh.pools("d p"))
	sh.run(0, "pools").prints(`^Pool \w+ serves, with these doubts:\n  - model_mismatch: ` + doubt)
	sh.run(0, "doctor").prints(`^INFO doubtful_pairs\n.*`+doubt, `^Nothing stops or endangers serving`)
	sh.run(0, "explain", "p", "d").prints(`\Ap -> d: may pair\n  - model_mismatch: `+doubt, `^Links`)
	sh.run(0, "wait", "--timeout", "0")
	sh.run(0, "ls", "--pairs-with", "p", "-o", "name").printsOnly("d")
	share, _, err := sh.fleet.Handshake(sh.Context(), client.HandshakeQuery{Producer: "p", Consumer: "d"})
	if err != nil || len(share.Workers) != 1 {
		sh.Errorf("the handshake got %+v, %v", share, err)
	}
	_, _, err = sh.fleet.Transfer(sh.Context(), "p", "d", plan.TransferOptions{})
	testkit.Check(sh, err)
}

func TestARevisionOnOneSideServesAndEveryPartAgrees(t *testing.T) {
	sh := newShell(t)
	sh.routable("p", asModel(engine.Model{Revision: "abc1234"}))
	sh.routable("d", asModel(engine.Model{}))
	sh.checkServes(`model.revision is "abc1234"`)
}

func TestAContextLengthOnOneSideIsADoubtAndNeverARefusal(t *testing.T) {
	sh := newShell(t)
	for name, length := range map[string]int{"p": 4096, "d": 32768} {
		sh.routable(name, func(s *engine.Spec) {
			s.Connector, s.Bootstrap = engine.SGLang, &engine.HostPort{Host: name + ".example", Port: 8998}
			s.Model.ContextLength = length
		})
	}
	sh.checkServes(`model.context_length is 4096 on the producer and 32768`)
	sh.run(0, "explain", "p", "d").prints(`^  model.context_length +4096 +32768$`)
}

func TestTheFeedKeepsApartWhatThePoolsKeepApart(t *testing.T) {
	for name, test := range map[string]struct {
		first, second engine.Model
		field         string
	}{
		"other weights": {engine.Model{Weights: "s1:aaaa"}, engine.Model{Weights: "s1:bbbb"}, "model.weights"},
		"other weights cached as main": {
			engine.Model{Revision: "main", Weights: "s1:aaaa"}, engine.Model{Revision: "main", Weights: "s1:bbbb"}, "model.weights",
		},
		"an unproven revision": {engine.Model{Revision: "abc1234"}, engine.Model{}, "model.revision"},
	} {
		t.Run(name, func(t *testing.T) {
			sh := newShell(t)
			sh.routable("p1", asModel(test.first))
			sh.routable("d1", asModel(test.first))
			holding := sh.feed()
			holding.awaitPools(map[string]string{"": "d1 p1"})
			sh.routable("p2", asModel(test.second))
			sh.routable("d2", asModel(test.second))
			holding.await(`"engine":"p2"`).await(`"engine":"d2"`).await(test.field)
			holding.awaitPools(map[string]string{"": "d1 p1"})
			sh.feed("--pairing", "label").awaitPools(sh.pools("d1 p1", "d2 p2"))
			sh.run(1, "wait", "--prefill", "2", "--timeout", "0")
		})
	}
}

func TestOtherWeightsAreNamedAndRefused(t *testing.T) {
	sh := newShell(t)
	for _, name := range []string{"pa", "da", "pb", "db"} {
		sh.routable(name, asModel(engine.Model{Weights: "s1:" + strings.Repeat(name[1:], 32)}))
	}
	sh.run(0, "pools").prints(`org/model +a{12} +nixl +1: pa +1: da$`, `org/model +b{12} +nixl +1: pb +1: db$`)
	sh.run(0, "doctor").prints(`of org/model \(weights a{12}\)`, `of org/model \(weights b{12}\)`)
	sh.run(1, "explain", "pa", "db").prints(`CANNOT pair`, `^  model.weights +s1:a{32} +s1:b{32}$`)
	sh.run(0, "ls", "--pairs-with", "pa", "-o", "name").printsOnly("da")
	_, _, handshake := sh.fleet.Handshake(t.Context(), client.HandshakeQuery{Producer: "pa", Consumer: "db"})
	_, _, transfer := sh.fleet.Transfer(t.Context(), "pa", "db", plan.TransferOptions{})
	if engine.CodeOf(handshake) != engine.CodeIncompatible || engine.CodeOf(transfer) != engine.CodeIncompatible {
		t.Errorf("the handshake got %v, and the transfer %v", handshake, transfer)
	}
	sh.run(0, "drain", "da", "db", "--yes")
	sh.run(1, "wait", "--prefill", "2", "--decode", "0", "--timeout", "0").remarks("(weights aaaaaaaaaaaa) has 1 prefill")
}

func TestAServedNameOnOneSideIsMendedByTheFlagThatIsNamed(t *testing.T) {
	for _, connector := range []engine.Connector{engine.SGLang, engine.NIXL} {
		for _, renamed := range []string{"p", "d"} {
			t.Run(string(connector)+" "+renamed, func(t *testing.T) {
				sh := newShell(t)
				start := func(name, servedName string) {
					sh.routable(name, func(s *engine.Spec) {
						s.Connector, s.Model.Name, s.KV.ModelPath = connector, servedName, "/models/m"
					})
				}
				other := strings.Trim("pd", renamed)
				start(renamed, "chat")
				start(other, "/models/m")
				const flag = "--served-model-name"
				if doctor := sh.run(1, "doctor").prints(`loads the same checkpoint`, flag); strings.Contains(doctor.stdout, "Start one") {
					t.Errorf("want no advice to start an engine, but %v", doctor)
				}
				sh.run(1, "explain", "p", "d").prints(flag)
				whole, filtered := sh.feed(), sh.feed("--model", "chat")
				whole.await(flag)
				filtered.await(flag)

				start(other, "chat")
				whole.awaitPools(map[string]string{"": "d p"})
				sh.run(0, "doctor")
			})
		}
	}
}

func TestDescribeShowsTheWeightsAndTheHandshakesSettings(t *testing.T) {
	sh := newShell(t)
	sh.routable("p", func(s *engine.Spec) {
		s.Model.Weights, s.Model.ContextLength = "s1:aaaa", 4096
		s.KV = engine.KV{DraftModel: "org/draft@1", HybridManager: new(false), SlidingWindowDType: "fp8", TransferMode: "layerwise"}
	})
	sh.run(0, "describe", "p").prints(`^Weights: +s1:aaaa$`, `context length 4096`,
		`draft model org/draft@1`, `hybrid manager off`, `sliding window dtype fp8`, `transfer mode layerwise`)
}

func TestADrainWarnsByThePoolsAlsoWhereRevisionsAreMissing(t *testing.T) {
	sh := newShell(t)
	sh.publish("p", engine.Prefill, 1, "node-a", dtype("bfloat16"))
	sh.publish("pinned", engine.Prefill, 1, "node-b", dtype("bfloat16"), revision("a"))
	sh.publish("odd", engine.Prefill, 1, "node-c", dtype("fp8"))
	sh.publish("d", engine.Decode, 1, "node-d", dtype("bfloat16"), revision("a"))
	sh.run(0, "drain", "--host", "node-b")
	sh.run(1, "drain", "--host", "node-a").remarks("without p, org/model has no ready prefill engine that pairs")
}
