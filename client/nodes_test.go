package client_test

import (
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// twoNodes splits a boot of two ranks between two machines.
func twoNodes() (first, second engine.Registration) {
	first = newBoot(engine.Prefill, 2, 0)
	second = first
	first.Workers, second.Workers, second.Lease = first.Workers[:1], first.Workers[1:], uuid.NewString()
	first.Node = &engine.Node{Name: "GPU-1", Addresses: []string{"198.51.100.1", "192.0.2.10"}}
	second.Node = &engine.Node{Name: "gpu-2", Rank: 1, Addresses: []string{"198.51.100.2", "[2001:DB8::2]"}}
	return first, second
}

func TestABootNeedsEveryNodeThatHasJoined(t *testing.T) {
	for name, workerless := range map[string]bool{"with ranks": false, "workerless": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := connect(t)
			first, second := twoNodes()
			if workerless {
				first.Workerless, first.Workers, second.Workers, second.Provisional = true, nil, nil, true
			}
			head, other := register(t, c, "p", first), register(t, c, "p", withTTL(second, 2))
			nodes := []engine.Node{
				{Name: "gpu-1", Addresses: []string{"192.0.2.10", "198.51.100.1"}},
				{Name: "gpu-2", Rank: 1, Addresses: []string{"198.51.100.2", "2001:db8::2"}},
			}
			equal(t, "the nodes", awaitState(t, c, "p", engine.Ready).Nodes, nodes)

			other.Abandon()
			s := awaitState(t, c, "p", engine.Incomplete)
			equal(t, "the loss", []any{s.Reason, s.LostNodes()}, []any{"lost node gpu-2", []string{"gpu-2"}})
			if found := read(c.Findings(t.Context()))(t); !strings.Contains(found.Findings[len(found.Findings)-1].Detail, "node gpu-2") {
				t.Errorf("no finding names the node: %+v", found.Findings)
			}

			first.Ready, first.UnreadyReason = new(false), "cannot reach node gpu-2"
			testkit.Check(t, head.Update(waitContext(t), first))
			equal(t, "the reason", awaitState(t, c, "p", engine.Unready).Reason, first.UnreadyReason)
			_, _, err := c.Lookup(t.Context(), client.LookupQuery{Name: "p"})
			wantCode(t, err, engine.CodeIncomplete)

			// The node's agent may come back in a new container, under another name.
			second.Lease, second.Node.Name, nodes[1].Name = uuid.NewString(), "gpu-2b", "gpu-2b"
			register(t, c, "p", second)
			testkit.Check(t, head.SetReady(waitContext(t), true))
			equal(t, "the nodes", awaitState(t, c, "p", engine.Ready).Nodes, nodes)
		})
	}
}

func TestEachNameOfANodeFindsAndCordonsItsEngine(t *testing.T) {
	t.Parallel()
	c := connect(t)
	first, second := twoNodes()
	publish(t, c, "p", first)
	publish(t, c, "p", second)
	for _, host := range []string{"gpu-1", "GPU-2.", "198.51.100.1", "198.51.100.2", "2001:db8:0::2"} {
		equal(t, "listed by "+host, len(read(c.List(t.Context(), client.ListQuery{Host: host}))(t).Engines), 1)
		equal(t, "resolved by "+host, read(c.Resolve(t.Context(), host))(t).Matches[0].By, engine.ByHost)
		must(c.Cordon(t.Context(), host, engine.CordonRequest{}))(t)
		equal(t, "cordoned by "+host, read(c.Get(t.Context(), "p"))(t).State, engine.Draining)
		testkit.Check(t, c.Uncordon(t.Context(), host))
		equal(t, "uncordoned by "+host, read(c.Get(t.Context(), "p"))(t).State, engine.Ready)
	}
}

func TestAnOlderProcessThatComesLateWaitsForItsSuccessor(t *testing.T) {
	t.Parallel()
	c := connect(t)
	aged := func(ms int64) engine.Registration {
		r := withTTL(newBoot(engine.Prefill, 1, 0), 2)
		r.AgeMS = ms
		return r
	}
	// Both began before either reached the registry, so it is the ages that order them.
	predecessor := register(t, c, "p", aged(60_000))
	successor := register(t, c, "p", aged(30_000))
	wantCode(t, awaitEnd(t, predecessor), engine.CodeSuperseded)

	late := must(c.RegisterInBackground("p", aged(45_000)))(t)
	t.Cleanup(late.Abandon)
	testkit.Eventually(t, "it is refused", func() bool { return engine.CodeOf(late.Status().Err) == engine.CodeRankConflict })
	equal(t, "the holder", read(c.Get(t.Context(), "p"))(t).BootID, successor.BootID())

	successor.Abandon()
	testkit.Check(t, late.Wait(waitContext(t)))
	equal(t, "the holder", read(c.Get(t.Context(), "p"))(t).BootID, late.BootID())
}

func TestDrainsAndCordonsOutliveAWipe(t *testing.T) {
	t.Parallel()
	first := registrytest.Start(t, registrytest.Options{})
	c := connect(t, first.URL)
	boots := map[string]*client.Registration{}
	for _, name := range []string{"drained", "cordoned", "lifted"} {
		r := withTTL(newBoot(engine.Prefill, 1, 0), 2)
		r.Node = &engine.Node{Name: name + "-node"}
		boots[name] = register(t, c, name, r)
		if name == "cordoned" {
			must(c.Cordon(t.Context(), r.Node.Name, engine.CordonRequest{Reason: "new driver"}))(t)
		} else {
			must(c.Drain(t.Context(), name, engine.DrainRequest{Reason: "slow GPU", Sticky: true}))(t)
		}
		testkit.Eventually(t, name+" hears of it", func() bool { return !boots[name].Status().DrainingSince.IsZero() })
	}
	must(c.Undrain(t.Context(), "lifted", ""))(t)
	testkit.Eventually(t, "it hears of the lifting", func() bool { return boots["lifted"].Status().DrainingSince.IsZero() })
	first.Stop()

	registrytest.Start(t, registrytest.Options{Listen: strings.TrimPrefix(first.URL, "http://")})
	for name, want := range map[string][]any{
		"drained": {engine.Draining, "slow GPU"}, "cordoned": {engine.Draining, "new driver"}, "lifted": {engine.Ready, ""},
	} {
		var s *engine.Summary
		testkit.Eventually(t, name+" returns", func() bool { s, _, _ = c.Get(t.Context(), name); return s != nil })
		equal(t, name+" at its return", []any{s.State, s.Reason}, want)
	}
	equal(t, "the cordon", read(c.Cordons(t.Context()))(t).Cordons[0].Host, "cordoned-node")

	// A worker's word cordons nobody else.
	neighbour := newBoot(engine.Decode, 1, 0)
	neighbour.Node = &engine.Node{Name: "cordoned-node"}
	equal(t, "a neighbour", publish(t, c, "neighbour", neighbour).State, engine.Ready)

	testkit.Check(t, c.Uncordon(t.Context(), "Cordoned-Node"))
	must(c.Undrain(t.Context(), "drained", ""))(t)
	for name, boot := range boots {
		testkit.Check(t, boot.SetReady(waitContext(t), true))
		equal(t, name+" in the end", read(c.Get(t.Context(), name))(t).State, engine.Ready)
	}
	equal(t, "the cordons", len(read(c.Cordons(t.Context()))(t).Cordons), 0)
}
