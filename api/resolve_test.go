package api_test

import (
	"net/url"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func (c caller) resolve(text string) string {
	c.t.Helper()
	var got []string
	for _, m := range decoded[engine.Matches](c.get("/v1/resolve?q=" + url.QueryEscape(text))).Matches {
		got = append(got, m.Name+" "+m.By)
		if m.EarlierBoot != nil {
			got = append(got, m.EarlierBoot.BootID)
		}
	}
	return strings.Join(got, " ")
}

func TestEveryAddressThatAnEngineHasOrHadLeadsToItsBoot(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	stock := newDecoder(1)
	stock.Workerless, stock.Workers, stock.Endpoint = true, nil, "http://192.0.2.10:8000"
	stock.Node = &engine.Node{Name: "gpu-1", SideChannels: []engine.HostPort{{Host: "198.51.100.10", Port: 5600}}}
	c.register("stock", stock)
	same(t, "a stock side channel", c.resolve("tcp://198.51.100.10:5600"), "stock address")
	same(t, "as a filter", c.names("address=198.51.100.10:5600"), "stock")

	boot := newBoot(3, 1)
	first, last := process(boot, 0, 1), process(boot, 2)
	c.register("p", first)
	c.register("p", last)
	c.release(last, "stopped")
	same(t, "a rank that has died", c.resolve("node-2.example:5602"), "p address")
	same(t, "its host", c.resolve("node-2.example"), "p host")
	c.release(first, "crashed")
	same(t, "the second rank of a crashed engine", c.resolve("node-1.example:5601"), "p address")

	second := bootOn("elsewhere")
	c.register("p", second)
	c.register("p", bootOn("node-0.example"))
	stock.BootID, stock.Lease, stock.Node, stock.Endpoint, boot.Lease = boot.Lease, stock.BootID, nil, "http://192.0.2.11:8000", stock.BootID
	c.register("stock", stock)
	for text, want := range map[string]string{
		"node-0.example:5600": "p address", "node-1.example:5601": "p earlier_boot " + boot.BootID, "node-1.example:5602": "",
		"elsewhere:5600": "p earlier_boot " + second.BootID, "elsewhere": "p earlier_boot " + second.BootID,
		"198.51.100.10:5600": "stock earlier_boot " + boot.Lease, "192.0.2.10:8000": "stock earlier_boot " + boot.Lease,
	} {
		same(t, text, c.resolve(text), want)
	}
	c.register("next", bootOn("elsewhere"))
	same(t, "an address that another engine has now", c.resolve("elsewhere:5600"), "next address")
}

func TestAnAddressIsFoundAsItIsPasted(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	for name, endpoint := range map[string]string{
		"v4": "http://10.0.1.12:8200", "near": "http://10.0.1.12:820",
		"v6": "http://[2001:db8::1]:8200", "short": "http://[2001:db8::]:8200",
	} {
		r := bootOn(name + ".example")
		r.Endpoint = endpoint
		c.register(name, r)
	}
	for want, texts := range map[string][]string{
		"v4 address": {
			"10.0.1.12:8200/v1/completions", "http://10.0.1.12:8200?x=1", "10.0.1.12:8200:", "10.0.1.12:8200#top", "[10.0.1.12:8200]",
			"HTTP://user:secret@10.0.1.12:8200/a//b?next=http://x:1", "url=http://10.0.1.12:8200/",
			"('10.0.1.12', 8200)", "('10.0.1.12', 8200):",
			"“10.0.1.12:8200”.", "\ufeff10.0.1.12:8200\u200b\u00a0\r\n", "[::ffff:10.0.1.12]:8200", "\"10.0.1.12:8200\":",
			"10.0.1.12:8200/v1//completions",
		},
		"v6 address": {"[2001:db8::1]:8200:", "[2001:db8::1]:8200/v1/completions", "('2001:db8::1', 8200)"},
		"v6 host":    {"2001:db8::1", "[2001:db8::1]", "http://[2001:db8::1]/health"},
		"short host": {"2001:db8::"},
		"v4 host":    {"v4.example:", "v4.example/health"},
		"v4 name":    {"v4:", "'v4'"},
		"":           {"10.0.1.12:82", "10.0.1.12:820000", ":", "//", "?"},
	} {
		for _, text := range texts {
			if got := c.resolve(text); got != want {
				t.Errorf("%q: got %q, want %q", text, got, want)
			}
		}
	}
}
