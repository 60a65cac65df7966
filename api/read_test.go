package api_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/registry"
)

func TestFilters(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	p, d, both := newBoot(2, 1), newDecoder(1), newBoot(1, 2)
	p.Labels, p.Endpoint = map[string]string{"zone": "a=b", "gpu": "h100"}, "http://Front.example:8100"
	d.Labels, d.Workers[0].Host = map[string]string{"zone": "c"}, "2001:db8::1"
	both.Role, both.Model.Name = engine.Both, "other"
	decoders := c.watch("role=decode&model=org/model")
	c.register("p", p)
	c.register("both", both)
	c.register("d", d)
	decoders.expect(d, "ready")
	for query, want := range map[string]string{
		"role=&model=&state=&label=":         "both d p",
		"role=PREFILL":                       "both p",
		"role=both":                          "both",
		"model=org/model":                    "d p",
		"label=zone=a=b&label=gpu=h100":      "p",
		"label=zone=c&label=gpu=h100":        "",
		"state=draining,incomplete":          "",
		"engine_id=" + d.Workers[0].EngineID: "d",
		"host=NODE-1.example":                "p",
		"address=node-1.example:5601":        "p",
		"address=node-1.example:5600":        "",
		"address=front.example:8100":         "p",
		"address=[2001:DB8:0::1]:5600":       "d",
	} {
		same(t, query, c.names(query), want)
	}
	same(t, "a filtered snapshot", len(c.watch("label=zone=c").snapshot.Engines), 1)
	same(t, "another namespace", c.in("default2").names("state=all"), "")
}

func TestAWatcherThatWasAwayGetsThePresent(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	stays, goes, next := newBoot(1, 1), newBoot(1, 2), newBoot(1, 4)
	c.register("a-stays", stays)
	c.register("b-goes", goes)
	c.register("c-restarts", newBoot(1, 3))
	w := c.watch("")
	c.Restart()
	same(t, "how the stream ended", w.end(), nil)
	c.http.CloseIdleConnections()
	c.release(goes, "crashed")
	c.register("c-restarts", next)
	before, after := w.snapshot.Engines, c.watch("").snapshot.Engines
	same(t, "the unchanged engine", fmt.Sprintf("%+v", after[0]), fmt.Sprintf("%+v", before[0]))
	same(t, "the engine that went", after[1].Reason+" "+after[1].Replicas[0].EngineID, "crashed "+goes.Workers[0].EngineID)
	same(t, "the engine that restarted", after[2].BootID, next.BootID)
	c.renew(stays).is(http.StatusOK)
	same(t, "data kept across the restart", c.lookup("a-stays", "").Workers[0].KVBaseAddrs[0], 1)
}

func TestANewRegistrySaysThatItIsUnsettled(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{Settle: 6 * time.Second}})
	w := c.watch("")
	same(t, "the snapshot", w.snapshot.Settled, false)
	same(t, "the header", c.get("engines/p/workers").is(http.StatusNotFound).header.Get(engine.HeaderSettled), "false")
	c.get("targets").refused(http.StatusServiceUnavailable, engine.CodeUnavailable)
	for bookmark := new(engine.Bookmark); !bookmark.Settled; {
		same(t, "the event", w.next(bookmark, true), engine.EventBookmark)
	}
	same(t, "the header", c.get("engines/p/workers").header.Get(engine.HeaderSettled), "")
	same(t, "the list", decoded[engine.List](c.get("engines")).Settled, true)
}

func TestPrometheusDiscoversEachEndpointOnce(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	same(t, "an empty fleet", string(c.get("targets").is(http.StatusOK).body), "[]\n")
	for offset := range 2 {
		boot := newBoot(1, 1)
		boot.Endpoint, boot.Parallel.DPOffset, boot.Labels = "https://[2001:db8::1]/v1", offset, map[string]string{"k8s.io/zone": "a"}
		c.register(fmt.Sprint("p", offset), boot)
	}
	c.register("no-endpoint", newBoot(1, 1))
	groups := decoded[[]struct {
		Targets []string
		Labels  map[string]string
	}](c.get("targets"))
	same(t, "groups", len(groups), 1)
	g := groups[0]
	same(t, "the group", fmt.Sprintln(g.Targets, g.Labels["__scheme__"], g.Labels["__meta_kvregistry_engine"],
		g.Labels["__meta_kvregistry_label_k8s_io_zone"]),
		"[[2001:db8::1]:443] https p0 a\n")
}
