//go:build compat

package compat

import (
	"net/http"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

// Every release so far reads only format 1.
func TestWhatNeedsANewFormatWaitsForTheLastOldReplica(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		cluster, err := testcluster.Start(t.Context(), testcluster.Options{Members: 1, Direct: true})
		testkit.Check(t, err)
		t.Cleanup(cluster.Close)
		start := func(binary string) (*testcluster.Replica, server) {
			replica, err := cluster.StartReplica(t.Context(), binary, "--settle", "0s")
			testkit.Check(t, err)
			return replica, server{t: t, url: replica.URL}
		}
		_, today := start(registrytest.Binary(t))
		_, other := start(registrytest.Binary(t))
		old, released := start(r.binary)
		testkit.Eventually(t, "all replicas are present", func() bool {
			return strings.Contains(string(today.call(http.StatusOK, http.MethodGet, "/v1/status", nil)), `"replicas":3`)
		})
		plain, onFabric := released.register(newBoot("default", "plain", "prefill")), newBoot("default", "on-fabric", "decode")
		onFabric.body["kv"] = object{"fabric": "ib0"}
		cordon := plain.namespace + "/cordons/192.0.2.10"
		for path, body := range map[string]any{cordon: nil, onFabric.path(): onFabric.body} {
			if reply := today.call(http.StatusServiceUnavailable, http.MethodPut, path, body); !strings.Contains(string(reply), "upgrade every replica") {
				t.Errorf("%s got %s", path, reply)
			}
		}
		released.call(http.StatusOK, http.MethodPost, plain.leasePath()+"/renew", nil)
		testkit.Check(t, cluster.Crashed())

		old.Kill()
		testkit.Eventually(t, "the cordon is taken", func() bool {
			status, _ := testkit.Send(t.Context(), http.MethodPut, today.url+cordon, nil)
			return status == http.StatusOK
		})
		other.register(onFabric)
		other.call(http.StatusOK, http.MethodPost, plain.leasePath()+"/renew", nil)
		listed := output(t, []string{"KVREGISTRY_SERVER=" + other.url}, r.binary, "ls", "--state", "draining", "-o", "name")
		if listed != "on-fabric\nplain\n" {
			t.Errorf("the release's command line lists %q", listed)
		}

		testkit.Check(t, old.Start())
		testkit.Eventually(t, "the old replica refuses the new format", func() bool { return old.Crashed() != nil })
		if log := old.LogTail(3); !strings.Contains(log, "has format 2") {
			t.Errorf("it said %s", log)
		}
	})
}
