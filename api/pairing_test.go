package api_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/plan"
)

// shake describes a handshake's workers: address, action, layers and links.
func (c caller) shake(query string) string {
	c.t.Helper()
	type peer struct {
		engine.Worker
		plan.Duty
	}
	var words []string
	for _, p := range decoded[struct{ Workers []peer }](c.get("handshake?" + query)).Workers {
		words = append(words, fmt.Sprintf("%v %s %v %d", p.KVBaseAddrs[0], p.Action, p.Layers, p.Links))
	}
	return strings.Join(words, ", ")
}

// withDP repeats a boot's workers for each DP rank, 0x100 apart and with ids of their own.
func withDP(boot engine.Registration, size int) engine.Registration {
	first := boot.Workers
	boot.Parallel.DP, boot.Workers = size, nil
	for dp := range size {
		for _, w := range first {
			w.Rank.DP, w.EngineID, w.KVBaseAddrs = dp, fmt.Sprint(w.EngineID, "_dp", dp),
				[]engine.Address{w.KVBaseAddrs[0] + engine.Address(dp<<8)}
			boot.Workers = append(boot.Workers, w)
		}
	}
	return boot
}

func TestAHandshakeIsOneWorkersShare(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	c.register("p", newBoot(4, 0xa000))
	c.register("d2", newDecoder(2))
	c.register("d8", newDecoder(8))
	same(t, "links", len(decoded[plan.Plan](c.get("plan?producer=p&consumer=d8")).Links), 8)
	same(t, "TP4 to TP2", c.shake("producer=p&consumer=d2&tp=1"), "0xa002 transfer [0 36] 1, 0xa003 transfer [0 36] 1")
	same(t, "TP4 to TP8", c.shake("producer=p&consumer=d8&tp=1"), "0xa000 transfer [0 36] 2")
	same(t, "for the producer", c.shake("producer=p&consumer=d8&tp=1&for=producer"), "0xd002 transfer [0 36] 1, 0xd003 transfer [0 36] 1")
	c.get("handshake?producer=p&consumer=d2&tp=2").refused(http.StatusBadRequest, engine.CodeInvalid, "tp")
	c.get("handshake?producer=p&consumer=nobody").refused(http.StatusNotFound, engine.CodeNotFound, "nobody")

	// Decoders of one shape share the cached answer, until the decoder's shape changes.
	c.register("twin", newDecoder(2))
	hits := c.status().Cache.Hits
	c.shake("producer=p&consumer=twin&tp=1")
	same(t, "hits", c.status().Cache.Hits, hits+1)
	c.register("twin", newDecoder(4))
	same(t, "after the decoder's restart", c.shake("producer=p&consumer=twin&tp=1"), "0xa001 transfer [0 36] 1")
	c.register("p", newBoot(4, 0xb000))
	same(t, "after the producer's restart", c.shake("producer=p&consumer=twin&tp=1"), "0xb001 transfer [0 36] 1")
}

func TestThePeersDPRankIsNeverTheAskers(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	p := withDP(newBoot(1, 0xa000), 4)
	c.register("p", p)
	c.register("d", withDP(newDecoder(1), 2))
	c.get("handshake?producer=p&consumer=d&consumer_dp=1").refused(http.StatusBadRequest, engine.CodeInvalid, "producer_dp is required")
	c.get("handshake?producer=p&consumer=d&producer_dp=4").refused(http.StatusBadRequest, engine.CodeInvalid, "producer_dp is 4")
	same(t, "by rank", c.shake("producer=p&consumer=d&producer_dp=3&consumer_dp=1"), "0xa300 transfer [0 36] 1")
	same(t, "for the producer", c.shake("producer=p&consumer=d&producer_dp=3&consumer_dp=1&for=producer"), "0xd100 transfer [0 36] 1")
	byID := "consumer=d&peer_engine_id=" + p.Workers[2].EngineID
	same(t, "by engine id", c.shake(byID), "0xa200 transfer [0 36] 1")
	c.get("handshake?producer_dp=1&"+byID).refused(http.StatusBadRequest, engine.CodeInvalid, "DP rank 2")

	next := withDP(newBoot(1, 0xb000), 4)
	waiting := c.later("handshake?wait=60s&consumer=d&peer_engine_id=" + next.Workers[1].EngineID)
	c.register("p", next)
	same(t, "a wait by engine id", decoded[engine.Lookup](<-waiting).Workers[0].KVBaseAddrs[0], 0xb100)
	same(t, "the current boot", c.get("handshake?"+byID).refused(http.StatusConflict, engine.CodeSuperseded).CurrentBootID, next.BootID)
	c.get("handshake?consumer=d&peer_engine_id=never").refused(http.StatusNotFound, engine.CodeNotFound, "never")
}

func TestAnSGLangRoomLeadsToTheProducersDPRank(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	p, d := withDP(newBoot(1, 0xa000), 3), withDP(newDecoder(1), 2)
	p.Connector, d.Connector, p.Bootstrap = engine.SGLang, engine.SGLang, &engine.HostPort{Host: "node-0.example", Port: 8998}
	c.register("p", p)
	c.register("d", d)
	for range 20 {
		got := decoded[plan.Transfer](c.do(http.MethodPost, "transfers",
			`{"producer": "p", "consumer": "d", "producer_dp": 2, "consumer_dp": 0}`))
		room, _ := got.Consumer.Body["bootstrap_room"].(float64)
		if room < 1 || room >= 1<<53 || int64(room)%3 != 2 || got.Producer.Body["bootstrap_room"] != room ||
			got.Consumer.Body["disagg_prefill_dp_rank"] != 2.0 {
			t.Fatalf("got %+v", got)
		}
	}
}

func TestRevisionsServeSideBySideAndDoNotPair(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	for name, r := range map[string]engine.Registration{"p": newBoot(1, 1), "d": newDecoder(1)} {
		for _, revision := range []string{"old", "new"} {
			r := process(r, 0)
			r.Model.Revision = revision
			c.register(name+"-"+revision, r)
		}
	}
	same(t, "ready engines", c.names("state=ready"), "d-new d-old p-new p-old")
	same(t, "partners of p-old", c.names("pairs_with=p-old"), "d-old")
	same(t, "partners of d-new", c.names("pairs_with=d-new"), "p-new")
	verdict := decoded[plan.Plan](c.get("plan?producer=p-old&consumer=d-new"))
	same(t, "the verdict", fmt.Sprint(verdict.Compatible, len(verdict.Links), len(verdict.Reasons)), "false 0 1")
	for _, a := range []answer{c.get("handshake?producer=p-old&consumer=d-new"),
		c.do(http.MethodPost, "transfers", `{"producer": "p-old", "consumer": "d-new"}`)} {
		reason := a.refused(http.StatusUnprocessableEntity, engine.CodeIncompatible).Reasons[0]
		same(t, "the code", reason.Code, plan.ModelMismatch)
		for _, phrase := range []string{"revision", "old", "new"} {
			same(t, "the detail has "+phrase, strings.Contains(reason.Detail, phrase), true)
		}
	}
}
