package api_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// another is a caller of a second, empty registry.
func (c caller) another() caller {
	c.Server = registrytest.Start(c.t, registrytest.Options{})
	return c
}

func (c caller) export() engine.Export {
	c.t.Helper()
	return decoded[engine.Export](c.get("/v1/export"))
}

// restore imports twice, and checks that the second time changes nothing.
func (c caller) restore(x engine.Export) engine.Imported {
	c.t.Helper()
	result := decoded[engine.Imported](c.do(http.MethodPost, "/v1/import", x))
	same(c.t, "changes of a second import", decoded[engine.Imported](c.do(http.MethodPost, "/v1/import", x)).Changed, 0)
	return result
}

func (c caller) history(name string) (boots string) {
	c.t.Helper()
	for _, b := range decoded[engine.History](c.get("engines/" + name + "/history")).Boots {
		boots += fmt.Sprintf("%s/%s ", b.BootID, b.Reason)
	}
	return boots
}

// known registers a boot, and gives it the generation that its client would send from then on.
func (c caller) known(name string, boot engine.Registration) engine.Registration {
	c.t.Helper()
	boot.Generation = c.register(name, boot).Generation
	return boot
}

func TestAnImportKeepsDrainsCordonsEvictionsAndHistory(t *testing.T) {
	old := newCaller(t, registrytest.Options{})
	first, running := old.known("p", newBoot(1, 1)), old.known("p", newBoot(1, 2))
	old.do(http.MethodPut, "engines/p/drain", engine.DrainRequest{Reason: "<b>slow</b>"}).is(http.StatusOK)
	evicted := old.known("evicted", newBoot(1, 3))
	old.do(http.MethodDelete, "engines/evicted", nil).is(http.StatusNoContent)
	old.in("other").register("held", newBoot(1, 4))
	old.in("other").do(http.MethodPut, "engines/held/drain", engine.DrainRequest{Sticky: true}).is(http.StatusOK)
	old.in("empty").do(http.MethodPut, "cordons/node-0.example", nil).is(http.StatusOK)
	x := old.export()

	for _, workersFirst := range []bool{false, true} {
		c := old.another()
		if workersFirst {
			c.register("p", running)
			c.in("other").register("held", newBoot(1, 5))
		}
		same(t, "what a dry run would change", decoded[engine.Imported](c.do(http.MethodPost, "/v1/import?dry_run=true", x)).Changed, 4)
		same(t, "changes", c.restore(x).Changed, 4)
		if !workersFirst {
			c.get("engines/p/workers").refused(http.StatusGone, engine.CodeDown)
			c.register("p", running)
			c.in("other").register("held", newBoot(1, 5))
		}
		same(t, "the drain", c.summary("p").Reason, "<b>slow</b>")
		same(t, "the history", c.history("p"), old.history("p"))
		same(t, "the sticky drain", c.in("other").summary("held").State, engine.Draining)
		same(t, "the boots of a name that has restarted", strings.Count(c.in("other").history("held"), "/"), 2)
		same(t, "the cordon", c.in("empty").register("new", newBoot(1, 6)).State, engine.Draining)
		first.Generation = 0
		c.put("p", first).refused(http.StatusConflict, engine.CodeSuperseded)
		c.put("evicted", evicted).refused(http.StatusGone, engine.CodeDown, "evicted")
		if diff := cmp.Diff(x.Engines[0], c.export().Engines[0]); diff != "" {
			t.Error(diff)
		}
	}
}

func TestAnImportNeitherDisplacesNorRevivesABoot(t *testing.T) {
	old := newCaller(t, registrytest.Options{})
	onEndpoint := func() engine.Registration {
		b := newBoot(1, 1)
		b.Endpoint = "http://node.example:8000"
		return b
	}
	zombie, earlier, stopped, owner := old.known("zombie", newBoot(1, 1)), old.known("replaced", newBoot(1, 1)),
		old.known("stopped", newBoot(1, 1)), old.known("owner", onEndpoint())
	old.do(http.MethodDelete, "engines/zombie", nil).is(http.StatusNoContent)
	later := old.known("replaced", newBoot(1, 1))
	old.register("usurper", onEndpoint())

	c := old.another()
	live := map[string]engine.Registration{"zombie": zombie, "replaced": earlier, "owner": owner}
	for name, boot := range live {
		c.register(name, boot)
	}
	c.register("stopped", stopped)
	c.release(stopped, "stopped")
	x := old.export()
	same(t, "notes", len(c.restore(x).Notes), 2)
	for name, boot := range live {
		same(t, name, c.summary(name).BootID+string(c.summary(name).State), boot.BootID+"ready")
		c.renew(boot).is(http.StatusOK)
	}
	c.put("stopped", stopped).refused(http.StatusGone, engine.CodeDown)

	// Once those boots are down, the export's later one may take over, and still register.
	c.release(earlier, "crashed")
	c.restore(x)
	same(t, "the history", c.history("replaced"), fmt.Sprintf("%s/expired %s/crashed ", later.BootID, earlier.BootID))
	same(t, "its state", c.register("replaced", later).State, engine.Ready)
}

func TestABadEntryKeepsTheWholeImportOut(t *testing.T) {
	old := newCaller(t, registrytest.Options{})
	old.register("a", newBoot(1, 1))
	old.register("b", newBoot(1, 1))
	c := old.another()
	for want, spoil := range map[string]func(*engine.Export){
		"use a newer one":            func(x *engine.Export) { x.Format++ },
		"listed twice":               func(x *engine.Export) { x.Engines[1].Name = "a" },
		"in engines[1], name is":     func(x *engine.Export) { x.Engines[1].Name = "../head" },
		"in engines[1], in boots[0]": func(x *engine.Export) { x.Engines[1].Boots[0].BootID = "7" },
		"boots is empty":             func(x *engine.Export) { x.Engines[1].Boots = nil },
		"role is":                    func(x *engine.Export) { x.Engines[1].Spec.Role = "chef" },
		"in cordons[0], host is":     func(x *engine.Export) { x.Cordons = []engine.ExportedCordon{{Namespace: "default"}} },
	} {
		x := old.export()
		spoil(&x)
		c.do(http.MethodPost, "/v1/import", x).refused(http.StatusBadRequest, engine.CodeInvalid, want)
	}
	same(t, "the engines", c.names("state=all"), "")
}
