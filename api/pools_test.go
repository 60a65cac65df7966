package api_test

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry"
)

func TestPoolsAndTheRevisionFilter(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	same(t, "an empty fleet", string(c.get("pools").is(http.StatusOK).body), `{"pools":[],"unpaired":[],"settled":true}`+"\n")
	w := c.watch("revision=b")
	for _, e := range []struct {
		name, revision string
		engine.Registration
	}{{"pa", "a", newBoot(1, 1)}, {"da", "a", newDecoder(1)}, {"pb", "b", newBoot(1, 1)}} {
		e.Model.Revision = e.revision
		c.register(e.name, e.Registration)
	}
	pools := decoded[plan.Pools](c.get("pools"))
	same(t, "the pool", fmt.Sprint(len(pools.Pools), pools.Pools[0].Revision, pools.Pools[0].Prefill, pools.Pools[0].Decode),
		"1a[pa] [da]")
	same(t, "the newcomer", pools.Unpaired[0].Name+" "+pools.Unpaired[0].Reasons[0].Code, "pb model_mismatch")
	same(t, "revision b alone", decoded[plan.Pools](c.get("pools?revision=b")).Unpaired[0].Reasons[0].Code, plan.NoPartner)
	same(t, "the list", len(decoded[engine.List](c.get("engines?revision=a")).Engines), 2)
	var seen engine.Summary
	w.next(&seen, false)
	same(t, "the watch", seen.Name, "pb")
	c.do(http.MethodPut, "engines/da/drain", nil).is(http.StatusOK)
	same(t, "pools after a drain", len(decoded[plan.Pools](c.get("pools")).Pools), 0)
}

func bootOn(host string) engine.Registration {
	boot := newBoot(1, 1)
	boot.Workers[0].Host = host
	return boot
}

func TestR10ACordonFollowsTheHostAndNotTheName(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	c.register("moves", bootOn("node-a"))
	c.in("other").register("tenant", bootOn("node-a"))
	w := c.watch("")
	cordon := decoded[engine.Cordon](c.do(http.MethodPut, "cordons/Node-A.", `{"reason": "new driver"}`))
	var seen engine.Summary
	w.next(&seen, false)
	same(t, "what routers see", fmt.Sprint(seen.State, " ", seen.Reason, " ", seen.Cordon.Host), "draining new driver node-a")
	same(t, "lookups", len(c.lookup("moves", "").Workers), 1)
	same(t, "another namespace", c.in("other").summary("tenant").State, engine.Ready)
	same(t, "an undrain", decoded[engine.Summary](c.do(http.MethodDelete, "engines/moves/drain", nil)).State, engine.Draining)
	same(t, "a repeated cordon", decoded[engine.Cordon](c.do(http.MethodPut, "cordons/node-a", nil)), cordon)

	c.Restart()
	c.http.CloseIdleConnections()
	same(t, "the list after a restart", decoded[engine.Cordons](c.get("cordons")).Cordons[0], cordon)
	same(t, "a name that moves away", c.register("moves", bootOn("node-b")).State, engine.Ready)
	same(t, "a new name on the host", c.register("new", bootOn("NODE-A")).State, engine.Draining)
	byEndpoint := bootOn("node-b")
	byEndpoint.Endpoint = "http://node-a:8000"
	same(t, "an endpoint on the host", c.register("front", byEndpoint).State, engine.Draining)

	c.do(http.MethodPut, "engines/front/drain", nil).is(http.StatusOK)
	for range 2 {
		c.do(http.MethodDelete, "cordons/node-a", nil).is(http.StatusNoContent)
	}
	same(t, "after uncordon", c.summary("new").State, engine.Ready)
	same(t, "an engine with a drain of its own", c.summary("front").State, engine.Draining)
	same(t, "the list", string(c.get("cordons").body), `{"cordons":[]}`+"\n")
}

func TestCordonsTakeAnySpellingAndRefuseWhatIsNoHost(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{MaxEngines: 1, MaxNamespaces: 1}})
	for _, spelling := range []string{"2001:DB8:0::1", "[2001:db8::1]", "%5B2001%3Adb8%3A%3A1%5D"} {
		same(t, spelling, decoded[engine.Cordon](c.do(http.MethodPut, "cordons/"+spelling, nil)).Host, "2001:db8::1")
	}
	for _, bad := range []string{"node:8000", "0.0.0.0", "a%2Fb", "%20", "a%00"} {
		c.do(http.MethodPut, "cordons/"+bad, nil).refused(http.StatusBadRequest, engine.CodeInvalid, "the host")
	}
	c.do(http.MethodPut, "cordons/node", `{"sticky": true}`).refused(http.StatusBadRequest, engine.CodeInvalid, "sticky")
	c.do(http.MethodPut, "cordons/node", nil).refused(http.StatusTooManyRequests, engine.CodeRateLimited, "--max-engines")
	c.in("other").do(http.MethodPut, "cordons/node", nil).refused(http.StatusTooManyRequests, engine.CodeRateLimited, "--max-namespaces")
}
