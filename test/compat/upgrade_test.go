//go:build compat

package compat

import (
	"bytes"
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

// newCluster returns an etcd, and what starts a replica on it.
func newCluster(t *testing.T) (*testcluster.Cluster, func(binary string) (*testcluster.Replica, server)) {
	cluster, err := testcluster.Start(t.Context(), testcluster.Options{Members: 1, Direct: true})
	testkit.Check(t, err)
	t.Cleanup(cluster.Close)
	return cluster, func(binary string) (*testcluster.Replica, server) {
		replica, err := cluster.StartReplica(t.Context(), binary, "--settle", "0s")
		testkit.Check(t, err)
		return replica, server{t: t, url: replica.URL}
	}
}

// Every release so far reads only format 1.
func TestWhatNeedsANewFormatWaitsForTheLastOldReplica(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		cluster, start := newCluster(t)
		_, today := start(registrytest.Binary(t))
		_, other := start(registrytest.Binary(t))
		old, released := start(r.binary)
		testkit.Eventually(t, "all replicas are present", func() bool {
			return strings.Contains(string(today.call(http.StatusOK, http.MethodGet, "/v1/status", nil)), `"replicas":3`)
		})
		plain, onFabric := released.register(newBoot("default", "plain", "prefill")), newBoot("default", "on-fabric", "decode")
		onFabric.body["kv"] = object{"fabric": "ib0"}
		cordon := plain.namespace + "/cordons/192.0.2.10"
		starting := newBoot("default", "starting", "decode")
		starting.body["provisional"], starting.body["workers"] = true, nil
		export := bytes.ReplaceAll(today.call(http.StatusOK, http.MethodGet, "/v1/export", nil), []byte(`"default"`), []byte(`"moved"`))
		for request, body := range map[string]any{
			"PUT " + cordon: nil, "PUT " + onFabric.path(): onFabric.body, "PUT " + starting.path(): starting.body, "POST /v1/import": json.RawMessage(export),
		} {
			method, path, _ := strings.Cut(request, " ")
			if reply := today.call(http.StatusServiceUnavailable, method, path, body); !strings.Contains(string(reply), "upgrade every replica") {
				t.Errorf("%s got %s", request, reply)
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
		other.register(starting)
		other.call(http.StatusOK, http.MethodPost, "/v1/import", json.RawMessage(export))
		today.call(http.StatusOK, http.MethodGet, "/v1/namespaces/moved/engines/plain/history", nil)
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

// These are stored in format 1, in fields that an old replica overlooks.
func TestWhatNeedsNoNewFormatWorksBesideAnOldReplica(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		cluster, start := newCluster(t)
		_, today := start(registrytest.Binary(t))
		_, released := start(r.binary)
		b := newBoot("default", "p", "prefill")
		b.body["ready"], b.body["unready_reason"], b.body["warnings"], b.body["watches_work"] = false, "loading", []string{"slow"}, true
		b.body["workers"].([]object)[0]["payload"] = make([]byte, 2<<20)
		today.register(b)
		released.call(http.StatusOK, http.MethodPost, b.leasePath()+"/renew", nil)
		released.call(http.StatusOK, http.MethodPut, b.path()+"/drain", object{"sticky": true})
		if workers := released.call(http.StatusOK, http.MethodGet, b.path()+"/workers", nil); len(workers) < 2<<20 {
			t.Errorf("the old replica serves %s", workers)
		}
		today.call(http.StatusNoContent, http.MethodDelete, b.leasePath()+"?scope=boot&reason=crashed&exit_code=137&signal=SIGKILL", nil)
		released.refuses(http.StatusGone, "down", http.MethodGet, b.path()+"/workers", nil)
		released.register(newBoot("default", "p", "prefill"))
		export := string(today.call(http.StatusOK, http.MethodGet, "/v1/export", nil))
		if !strings.Contains(export, `"sticky":true`) || !strings.Contains(export, `"reason":"crashed"`) {
			t.Errorf("the export is %s", export)
		}
		testkit.Check(t, cluster.Crashed())
	})
}
