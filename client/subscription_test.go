package client_test

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func TestTheCachesWatchFollowsOnlyTheEnginesInUse(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		// spoil changes a request as a load balancer would see it.
		spoil   func(*http.Request)
		watches int64
	}{
		"one replica":                {func(*http.Request) {}, 1},
		"lookups on another replica": {func(r *http.Request) { r.Header.Del(engine.HeaderWatch) }, 2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var (
				watches atomic.Int64
				sent    callLog[string]
			)
			target := must(url.Parse(sharedURL()))(t)
			proxy := httptest.NewServer(&httputil.ReverseProxy{
				Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target); c.spoil(r.Out) }, ErrorLog: log.New(io.Discard, "", 0),
				ModifyResponse: func(resp *http.Response) error {
					if strings.HasSuffix(resp.Request.URL.Path, "/watch") {
						watches.Add(1)
						resp.Body = recordedBody{resp.Body, &sent}
					}
					return nil
				},
			})
			t.Cleanup(proxy.Close)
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
			equal(t, "whether the watch told of other engines", strings.Contains(strings.Join(sent.all(), ""), "unused"), false)
			equal(t, "watches", watches.Load(), c.watches)
		})
	}
}

type recordedBody struct {
	io.ReadCloser
	log *callLog[string]
}

func (r recordedBody) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	r.log.add(string(p[:n]))
	return n, err
}
