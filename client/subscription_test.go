package client_test

import (
	"fmt"
	"net/http"
	"path"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func TestTheCachesWatchFollowsOnlyTheEnginesInUse(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		// spoil changes a request as a load balancer would see it.
		spoil   func(*http.Request)
		watches int
	}{
		"one replica": {func(*http.Request) {}, 1},
		"requests on another replica": {func(r *http.Request) {
			if strings.Contains(r.URL.Path, "/subscriptions/") {
				r.URL.Path = path.Join(path.Dir(r.URL.Path), uuid.NewString())
			}
		}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			proxy := testkit.NewHTTPProxy(t, sharedURL())
			proxy.Set(func(_ http.ResponseWriter, r *http.Request) bool { c.spoil(r); return false })
			direct, drops := connect(t), &callLog[client.Drop]{}
			publish(t, direct, "p", newBoot(engine.Prefill, 1, 1))
			publish(t, direct, "unused", newBoot(engine.Prefill, 1, 1))
			peers := connect(t, proxy.URL).NewPeerCache(client.PeerCacheOptions{OnDrop: drops.add})
			defer peers.Close()
			testkit.Eventually(t, "the cache watches", func() bool { return peers.Stats().Watch.Connected })
			equal(t, "replicas in the answer", len(lookUp(t, peers, "p").Engine.Replicas), 1)
			publish(t, direct, "unused", newBoot(engine.Prefill, 1, 2))
			publish(t, direct, "p", newBoot(engine.Prefill, 1, 2))
			equal(t, "the drop", drops.await(t, 1)[0].Reason, engine.ReasonSuperseded)
			_, heard := peers.Table().Last("unused")
			equal(t, "whether the watch told of other engines", heard, false)
			equal(t, "watches", proxy.Count("/watch"), c.watches)
		})
	}
}

func TestAWatchShedsTheNamesThatTheCacheNoLongerUses(t *testing.T) {
	t.Parallel()
	proxy, direct := testkit.NewHTTPProxy(t, sharedURL()), connect(t)
	publish(t, direct, "p", newBoot(engine.Prefill, 1, 1))
	peers, drops := newCache(t, connect(t, proxy.URL), client.PeerCacheOptions{})
	before := lookUp(t, peers, "p")
	for i := range 100 {
		_, err := peers.Lookup(t.Context(), client.LookupQuery{Name: fmt.Sprint("nobody-", i)})
		wantCode(t, err, engine.CodeNotFound)
	}
	equal(t, "watches, drops and a hit", []any{proxy.Count("/watch"), len(drops.all()), lookUp(t, peers, "p") == before}, []any{2, 0, true})
}
