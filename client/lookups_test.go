package client_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func TestEachOfManyLookupsGetsWhatItsOwnWould(t *testing.T) {
	t.Parallel()
	c := connect(t)
	old := publish(t, c, "p", newBoot(engine.Prefill, 2, 0))
	now := publish(t, c, "p", newBoot(engine.Prefill, 2, 100))
	large := newBoot(engine.Prefill, 1, 0)
	large.Workers[0].Payload = make([]byte, 7<<20)
	publish(t, c, "large", large)
	results := read(c.LookupMany(t.Context(), []engine.LookupRequest{
		{Name: "p", BootID: now.BootID, Version: now.Version}, {Name: "p", BootID: old.BootID}, {Name: "p", Version: old.Version},
		{Name: "p", DP: new(1)}, {Name: "unknown"}, {Name: "large"}, {Name: "large"}, {Name: "p", DP: new(0)},
	}, false))(t)
	var codes []engine.Code
	for _, r := range results {
		codes = append(codes, "")
		if r.Error != nil {
			codes[len(codes)-1] = r.Error.Code
		}
	}
	equal(t, "codes", codes, []engine.Code{
		"", engine.CodeSuperseded, engine.CodeVersionChanged, engine.CodeInvalid, engine.CodeNotFound, "", engine.CodeTooLarge, "",
	})
	equal(t, "the first", &engine.Lookup{Engine: *results[0].Engine, Workers: results[0].Workers},
		read(c.Lookup(t.Context(), client.LookupQuery{Name: "p"}))(t))

	_, _, err := c.LookupMany(t.Context(), make([]engine.LookupRequest, engine.MaxLookups+1), true)
	wantCode(t, err, engine.CodeInvalid)
}

func TestAPeerCacheJoinsTheLookupsThatWaitForOthers(t *testing.T) {
	t.Parallel()
	proxy, names := testkit.NewHTTPProxy(t, sharedURL()), make([]string, 16)
	for i := range names {
		names[i] = fmt.Sprint("p", i)
		publish(t, connect(t), names[i], newBoot(engine.Prefill, 1, engine.Address(i)))
	}
	peers := connect(t, proxy.URL).NewPeerCache(client.PeerCacheOptions{})
	defer peers.Close()
	defer peers.Table().Follow(client.Neighbours{}, names...)()
	testkit.Check(t, peers.Table().WaitFor(waitContext(t), client.Neighbours{}, names...))

	gate := make(chan struct{})
	proxy.Set(func(_ http.ResponseWriter, req *http.Request) bool {
		if strings.HasSuffix(req.URL.Path, "/workers") {
			<-gate
		}
		return false
	})
	var asking sync.WaitGroup
	for i, name := range names {
		asking.Go(func() {
			peer, err := peers.Lookup(waitContext(t), client.LookupQuery{Name: name, Lean: true})
			if err != nil || peer.Workers[0].KVBaseAddrs[0] != engine.Address(i) {
				t.Errorf("%s is %+v, %v", name, peer, err)
				return
			}
			peer.Release()
		})
	}
	testkit.Eventually(t, "all but two wait", func() bool { return peers.Waiting() == len(names)-2 })
	close(gate)
	asking.Wait()
	equal(t, "single and joined requests", []int{proxy.Count("/workers"), proxy.Count("/lookups")}, []int{2, 1})
}
