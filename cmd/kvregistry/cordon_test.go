package main

import (
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func TestWaitingForACordonNeverCallsAServingHostEmpty(t *testing.T) {
	sh := newShell(t)
	team := sh.with("KVREGISTRY_NAMESPACE=team")
	held := map[string]*engine.Registration{}
	run := func(namespace, name, host string, node *engine.Node) {
		r := &engine.Registration{BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: 300, Node: node, WatchesWork: true}
		r.Role, r.Model.Name, r.Endpoint, r.Workerless = engine.Both, "m", "http://"+host+":8000", true
		held[name] = r
		_, err := sh.fleet.In(namespace).Publish(t.Context(), name, r)
		testkit.Check(t, err)
	}
	// finish does what an agent does when a drained engine has no work left.
	finish := func(namespace, name string) {
		c := sh.fleet.In(namespace)
		testkit.Eventually(t, name+" is drained", func() bool {
			s, _, err := c.Get(t.Context(), name)
			testkit.Check(t, err)
			held[name].IdleForDrain = s.DrainingSince()
			return s.State == engine.Draining
		})
		_, err := c.Publish(t.Context(), name, held[name])
		testkit.Check(t, err)
	}
	run("team", "p", "192.0.2.1", &engine.Node{Name: "gpu-1", Addresses: []string{"172.17.0.1", "192.0.2.1", "198.51.100.1"}})
	run("team", "far", "192.0.2.2", &engine.Node{Name: "gpu-2", Addresses: []string{"172.17.0.1", "192.0.2.2"}})

	sh.run(1, "cordon", "gpu-1", "--wait").remarks("p of namespace team also runs on gpu-1", "cordon -n team gpu-1 --wait")
	team.run(1, "cordon", "gpu-1.cluster", "--wait").remarks("no live engine is known on gpu-1.cluster")
	for _, host := range []string{"gpu-1", "198.51.100.1"} {
		waiting := team.start("", "cordon", host, "--wait")
		finish("team", "p")
		waiting.wait().exited(0).remarks("no work is left")
		team.run(0, "uncordon", host)
	}

	// An engine that registers itself has no node, so only the address that it gives cordons it.
	run("team", "own", "198.51.100.1", nil)
	waiting := team.start("", "drain", "--host", "gpu-1", "--wait")
	finish("team", "p")
	waiting.wait().exited(1).remarks("own of namespace team also runs on gpu-1", "cordon -n team 198.51.100.1 --wait")
}
