package api_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func (w *watched) names() string {
	var names []string
	for _, e := range w.snapshot.Engines {
		names = append(names, e.Name)
	}
	return strings.Join(names, " ")
}

func TestAWatchFollowsChosenEnginesAndThoseOfItsLookups(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	p, d, id := newBoot(2, 1), newDecoder(2), uuid.NewString()
	c.register("named", newBoot(2, 1))
	c.register("p", p)
	c.register("d", d)
	w := c.follow("lean=true&role=decode", engine.Subscription{ID: id, Engines: []string{"named", "later"}})
	same(t, "the snapshot", fmt.Sprint(w.names(), w.snapshot.Engines[0].Replicas, w.snapshot.Engines[0].Hosts), "named[] []")

	const handshake = "handshake?producer=p&consumer=d&lean=true"
	same(t, "a stranger's watch", c.with(engine.HeaderWatch, uuid.NewString()).get(handshake).header.Get(engine.HeaderWatched), "")
	for range 2 {
		reply := c.with(engine.HeaderWatch, id).get(handshake)
		same(t, "its own watch", reply.header.Get(engine.HeaderWatched), "true")
		same(t, "replicas in a lean reply", len(decoded[engine.Lookup](reply).Engine.Replicas), 0)
		c.with("If-None-Match", reply.header.Get("ETag")).get("handshake?producer=p&consumer=d").is(http.StatusOK)
	}
	w.expect(p, "ready")
	w.expect(d, "ready")
	c.register("unchosen", newBoot(1, 1))
	c.release(p, "crashed")
	w.expect(p, "down/crashed")
	later := newBoot(1, 1)
	c.register("later", later)
	w.expect(later, "ready")

	c.do(http.MethodPost, "watch", engine.Subscription{Engines: []string{"a/b"}}).
		refused(http.StatusBadRequest, engine.CodeInvalid, "an entry of engines")
}

func TestEnginesAreAddedToAnOpenWatch(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	p, later, id := newBoot(1, 1), newBoot(1, 1), uuid.NewString()
	c.register("p", p)
	w, names := c.follow("", engine.Subscription{ID: id}), engine.Names{Engines: []string{"later", "p"}}
	c.do(http.MethodPost, "subscriptions/"+uuid.NewString(), names).refused(http.StatusNotFound, engine.CodeNotFound, "open a new one")
	c.do(http.MethodPost, "subscriptions/"+id, engine.Names{Engines: []string{"a/b"}}).
		refused(http.StatusBadRequest, engine.CodeInvalid, "an entry of engines")
	same(t, "the known engines", fmt.Sprint(decoded[engine.Names](c.do(http.MethodPost, "subscriptions/"+id, names)).Engines), "[p]")
	w.expect(p, "ready")
	c.register("unchosen", newBoot(1, 1))
	c.register("later", later)
	w.expect(later, "ready")
}

func TestAWatchIsFilledUpWithOthersOfEachKind(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boots := map[string]engine.Registration{}
	add := func(name, model string) engine.Registration {
		b := newBoot(1, 1)
		b.Model.Name = model
		boots[name] = b
		c.register(name, b)
		return b
	}
	for i := range 12 {
		add(fmt.Sprint("alike-", i), "org/model")
		add(fmt.Sprint("unlike-", i), "other")
	}
	choose := func(near string) *watched {
		c.register(near, newDecoder(1))
		return c.follow("role=prefill", engine.Subscription{Engines: []string{"alike-0"}, MaxPeers: 3, Self: near})
	}
	w := choose("d-0")
	same(t, "the kinds", fmt.Sprint(strings.Count(w.names(), "alike-"), strings.Count(w.names(), "unlike-"),
		strings.HasPrefix(w.names(), "alike-0 ")), "3 3 true")
	same(t, "another rank's choice", choose("d-0").names(), w.names())
	same(t, "whether other engines choose others",
		slices.ContainsFunc([]string{"d-1", "d-2"}, func(near string) bool { return choose(near).names() != w.names() }), true)

	add("no-room", "org/model")
	leaving := boots[w.snapshot.Engines[1].Name]
	c.release(leaving, "stopped")
	w.expect(leaving, "down/stopped")
	add("still-no-room", "other")
	first := add("new", "org/model")
	w.expect(first, "ready")
	second := add("new", "org/model")
	w.expect(first, "down/superseded")
	w.expect(second, "ready")
}
