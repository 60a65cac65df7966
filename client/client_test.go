package client_test

import (
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/plan"
)

func TestBadOptionsNameTheCause(t *testing.T) {
	for want, o := range map[string]client.Options{
		"ftp://x":          {Servers: []string{"ftp://x"}},
		"list of servers":  {Servers: []string{" , "}},
		"use a token":      {Servers: []string{"http://user:secret@x"}},
		"the namespace":    {Namespace: "a/b"},
		"line break":       {Token: "a\nb"},
		"CA certificate":   {CACert: "absent.pem"},
		"no PEM":           {CACert: "client.go"},
		"both a client":    {ClientKey: "key.pem"},
		"want a positive":  {Timeout: -1},
		"client certifica": {ClientCert: "absent.pem", ClientKey: "absent.pem"},
	} {
		if _, err := client.New(o); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%+v: got %v, want an error with %q", o, err, want)
		}
	}
}

func TestEveryRouteRoundTrips(t *testing.T) {
	t.Parallel()
	// A server may be given without its scheme, and with a slash.
	c, ctx := connect(t, strings.TrimPrefix(sharedURL(), "http://")+"/"), t.Context()
	r := newBoot(engine.Prefill, 2, 1<<64-2)
	r.Labels, r.Seq, r.Workers[1].Payload = map[string]string{"team": "a&b=c"}, 7, []byte{0, 255}
	p, d := publish(t, c, "p", r), publish(t, c, "d", newBoot(engine.Decode, 4, 0))

	equal(t, "renewal", *must(c.Renew(ctx, r.Lease))(t), engine.Renewed{TTLSeconds: 300, Seq: 7})
	equal(t, "summary", *read(c.Cached().Get(ctx, "p"))(t), p)
	for _, q := range []client.ListQuery{
		{Filter: client.Filter{Role: engine.Prefill, Model: "m"}}, {Filter: client.Filter{Labels: r.Labels}},
		{EngineID: r.Workers[0].EngineID}, {PairsWith: "d"},
	} {
		equal(t, "list", read(c.List(ctx, q))(t).Engines, []engine.Summary{p})
	}
	equal(t, "by address", read(c.List(ctx, client.ListQuery{Address: "192.0.2.10:5603"}))(t).Engines, []engine.Summary{d})
	equal(t, "by host", len(read(c.List(ctx, client.ListQuery{Host: "192.0.2.99"}))(t).Engines), 0)
	equal(t, "tp 0", read(c.Lookup(ctx, client.LookupQuery{Name: "p", TP: client.At(0)}))(t).Workers, r.Workers[:1])
	equal(t, "ranks", len(read(c.Ranks(ctx, "p"))(t).Ranks), 2)
	equal(t, "history", read(c.History(ctx, "p"))(t).Boots[0].BootID, r.BootID)
	equal(t, "plan", len(read(c.Plan(ctx, "p", "d"))(t).Links), 4)
	equal(t, "handshake", read(c.Handshake(ctx, client.HandshakeQuery{Producer: "p", Consumer: "d", TP: 3}))(t).Workers,
		[]client.PeerWorker{{Worker: r.Workers[1], Duty: plan.Duty{Action: plan.ActionTransfer, Layers: [2]int{0, 4}, Links: 2}}})
	pushed := read(c.Handshake(ctx, client.HandshakeQuery{Producer: "p", Consumer: "d", ForProducer: true, TP: 1, PeerDP: client.At(0)}))(t)
	equal(t, "the producer's peers", []int{pushed.Workers[0].Rank.TP, pushed.Workers[1].Rank.TP}, []int{2, 3})
	equal(t, "transfer", read(c.Transfer(ctx, "p", "d", plan.TransferOptions{ProducerDP: new(0)}))(t).Producer.BootID, r.BootID)
	equal(t, "quorum", must(c.Status(ctx))(t).Etcd.Quorum, true)
	if len(read(c.Namespaces(ctx))(t).Namespaces) == 0 {
		t.Error("no namespace is listed")
	}

	equal(t, "drained", must(c.Drain(ctx, "p", engine.DrainRequest{Reason: "why"}))(t).Reason, "why")
	equal(t, "undrained", must(c.Undrain(ctx, "p", r.BootID))(t).State, engine.Ready)
	e, _ := errors.AsType[*engine.Error](c.Evict(ctx, "p", uuid.NewString()))
	equal(t, "evicting another boot", []string{string(e.Code), e.CurrentBootID}, []string{"superseded", r.BootID})
	testkit.Check(t, c.Evict(ctx, "d", d.BootID))
	testkit.Check(t, c.Release(ctx, r.Lease, engine.ReasonCrashed))
	down := read(c.List(ctx, client.ListQuery{State: engine.Down}))(t).Engines
	equal(t, "reasons", []string{down[0].Reason, down[1].Reason}, []string{"evicted", "crashed"})
}

func TestANameCannotReachAnotherRoute(t *testing.T) {
	t.Parallel()
	c := connect(t)
	publish(t, c, "p", newBoot(engine.Prefill, 1, 0))
	for _, name := range []string{"", "p/drain", "p?x", "../engines/p"} {
		wantCode(t, c.Evict(t.Context(), name, ""), engine.CodeInvalid)
	}
	wantCode(t, c.Release(t.Context(), "../engines/p", ""), engine.CodeInvalid)
}

func TestAWaitingLookupOutlastsTheTimeout(t *testing.T) {
	t.Parallel()
	direct := connect(t)
	c := must(client.New(client.Options{Namespace: direct.Namespace(), Timeout: 500 * time.Millisecond}))(t)
	defer c.Close()
	late := newBoot(engine.Prefill, 1, 0)
	defer time.AfterFunc(time.Second, func() { _, _ = direct.Publish(t.Context(), "p", &late) }).Stop()
	got := read(c.Lookup(t.Context(), client.LookupQuery{Name: "p", Conditions: client.Conditions{Wait: time.Minute}}))(t)
	equal(t, "boot", got.Engine.BootID, late.BootID)
}

func TestReadsFailOverAndStayWithTheServerThatAnswered(t *testing.T) {
	t.Parallel()
	broken, hanging, good := testkit.NewHTTPProxy(t, sharedURL()), testkit.NewHTTPProxy(t, sharedURL()), testkit.NewHTTPProxy(t, sharedURL())
	broken.Cut()
	hanging.Set(testkit.Hang)
	publish(t, connect(t), "p", newBoot(engine.Prefill, 1, 0))
	c := connect(t, broken.URL, hanging.URL, good.URL)
	for range 3 {
		equal(t, "name", read(c.Get(t.Context(), "p"))(t).Name, "p")
	}
	equal(t, "requests", []int{hanging.Count("GET"), good.Count("GET")}, []int{1, 3})
}

func TestAStaleAnswerIsTheLastResort(t *testing.T) {
	t.Parallel()
	stale, fresh := testkit.NewHTTPProxy(t, sharedURL()), testkit.NewHTTPProxy(t, sharedURL())
	stale.Set(func(w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set(engine.HeaderStale, "7")
		return false
	})
	c := connect(t, stale.URL, fresh.URL)
	_, freshness, err := c.Get(t.Context(), "p")
	wantCode(t, err, engine.CodeNotFound)
	equal(t, "with a fresh replica", freshness, client.Freshness{Settled: true})

	fresh.Cut()
	_, freshness, err = c.Get(t.Context(), "p")
	wantCode(t, err, engine.CodeNotFound)
	equal(t, "without one", freshness, client.Freshness{Stale: true, Age: 7 * time.Second})
}

func TestAnotherProgramsAnswerIsUnavailable(t *testing.T) {
	t.Parallel()
	proxy := testkit.NewHTTPProxy(t, sharedURL())
	c, lease := connect(t, proxy.URL), uuid.NewString()
	for _, status := range []int{http.StatusOK, http.StatusFound, http.StatusNotFound, http.StatusGone} {
		proxy.Set(func(w http.ResponseWriter, _ *http.Request) bool {
			w.Header().Set("Location", sharedURL())
			http.Error(w, "<html>", status)
			return true
		})
		_, _, err := c.Get(t.Context(), "p")
		wantCode(t, err, engine.CodeUnavailable)
	}

	proxy.Set(func(http.ResponseWriter, *http.Request) bool { panic(http.ErrAbortHandler) })
	_, err := c.Renew(t.Context(), lease)
	wantCode(t, err, engine.CodeUnavailable)
	if strings.Contains(err.Error(), lease) || !strings.Contains(err.Error(), proxy.URL) {
		t.Errorf("%q should name the server and not the lease", err)
	}
}

func TestARawWatchEndsWithItsCause(t *testing.T) {
	t.Parallel()
	proxy := testkit.NewHTTPProxy(t, sharedURL())
	c := connect(t, proxy.URL)
	var seen []string
	for event, err := range c.Watch(waitContext(t), client.Filter{Role: engine.Prefill}) {
		switch event.Type {
		case engine.EventBookmark:
			continue
		case engine.EventSnapshot:
			publish(t, c, "d", newBoot(engine.Decode, 1, 0))
			publish(t, c, "p", newBoot(engine.Prefill, 1, 0))
		default:
			proxy.Cut()
		}
		seen = append(seen, event.Type+event.Engine.Name+string(engine.CodeOf(err)))
	}
	equal(t, "events", seen, []string{"snapshot", "enginep", "unavailable"})
}
