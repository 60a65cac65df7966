package api_test

import (
	"net/http"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func bootAt(endpoint string) engine.Registration {
	r := newBoot(1, 0xa000)
	r.Endpoint = endpoint
	return r
}

func TestAStartingEngineTakesNoEndpoint(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	healthy, second := bootAt("http://node:8000"), bootAt("http://Node:8000/")
	c.register("healthy", healthy)
	w := c.watch("")
	agent := agentOf(second)
	agent.Spec = second.Spec
	c.register("second", agent)
	w.expect(second, "incomplete/starting")
	c.quiet(w)
	c.register("second", second)
	same(t, "the holder", c.summary("healthy").EndpointHolder, "second")
}

func TestAnEndpointGoesBackOnlyToAnEngineThatRenews(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	alive, dead, last := bootAt("http://node:8000"), bootAt("http://node:8000"), bootAt("http://node:8000")
	c.register("alive", alive)
	c.register("dead", dead)
	c.register("last", last)
	same(t, "the holder", c.summary("alive").EndpointHolder, "last")
	c.renew(alive).is(http.StatusOK)
	c.release(last, "crashed")
	w := c.watch("")

	// The engine in between still has a lease, and may be the one that listens.
	c.renew(alive).is(http.StatusOK)
	c.quiet(w)
	c.release(dead, "crashed")
	w.expect(dead, "down/crashed")
	c.quiet(w)
	same(t, "the reason before a renewal", c.summary("alive").Reason, engine.ReasonEndpointTaken)

	c.renew(alive).is(http.StatusOK)
	same(t, "the holder", w.expect(alive, "ready").EndpointHolder, "")
}

func TestAnExpiredBootTakesItsEndpointAgain(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	first, later := bootAt("http://node:8000"), bootAt("http://node:8000")
	later.TTLSeconds = shortTTL
	c.register("first", first)
	c.register("later", later)
	w := c.watch("")
	c.beat(first)
	w.expect(later, "down/expired")
	w.expect(first, "ready")
	same(t, "the later boot", c.register("later", later).State, engine.Ready)
	same(t, "the holder", c.summary("first").EndpointHolder, "later")
}
