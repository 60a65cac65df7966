package api_test

import (
	"net/http"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestADrainedEngineIsResolvableButNotRoutable(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	p := newBoot(1, 0xa000)
	c.register("p", p)
	c.register("d", newDecoder(1))
	w := c.watch("")
	c.do(http.MethodPut, "engines/p/drain", `{"reason": "new driver"}`).is(http.StatusOK)
	w.expect(p, "draining/new driver")
	c.renew(p).is(http.StatusOK)
	same(t, "after republishing", c.register("p", p).State, engine.Draining)
	same(t, "partners", c.names("pairs_with=d"), "")
	c.do(http.MethodPost, "transfers", `{"producer": "p", "consumer": "d"}`).refused(http.StatusConflict, engine.CodeNotRoutable)
	same(t, "the handshake", c.shake("producer=p&consumer=d"), "0xa000 transfer [0 36] 1")

	c.do(http.MethodDelete, "engines/p/drain", nil).is(http.StatusOK)
	w.expect(p, "ready")
	c.do(http.MethodPut, "engines/nobody/drain", nil).refused(http.StatusNotFound, engine.CodeNotFound)
}

func TestOnlyAStickyDrainOutlivesItsBoot(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	c.register("p", newBoot(1, 1))
	c.do(http.MethodPut, "engines/p/drain", nil).is(http.StatusOK)
	second := newBoot(1, 2)
	same(t, "after a plain drain", c.register("p", second).State, engine.Ready)
	c.do(http.MethodPut, "engines/p/drain", `{"sticky": true}`).is(http.StatusOK)
	// An engine that drains itself on the way out does not weaken the operator's drain.
	c.do(http.MethodPut, "engines/p/drain", engine.DrainRequest{BootID: second.BootID}).is(http.StatusOK)
	c.release(second, "stopped")
	same(t, "after a sticky drain", c.register("p", newBoot(1, 3)).State, engine.Draining)
}

func TestAnEvictedBootIsGoneForGood(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(1, 0xa000)
	c.register("p", boot)
	w := c.watch("")
	for range 2 {
		c.do(http.MethodDelete, "engines/p?boot_id="+boot.BootID, nil).is(http.StatusNoContent)
	}
	w.expect(boot, "down/evicted")
	c.renew(boot).refused(http.StatusNotFound, engine.CodeLeaseNotFound)
	same(t, "the reason", c.put("p", boot).refused(http.StatusGone, engine.CodeDown).Reason, "evicted")
	next := newBoot(1, 0xb000)
	c.register("p", next)
	w.expect(next, "ready")
}

func TestOneUnreadyLeaseKeepsAnEngineOutOfRouting(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(1, 0xa000)
	agent := process(boot)
	agent.Ready = new(false)
	c.register("p", agent)
	same(t, "while one is unready", c.register("p", boot).State, engine.Unready)
	c.lookup("p", "")
	agent.Ready = nil
	same(t, "once both are ready", c.register("p", agent).State, engine.Ready)
}
