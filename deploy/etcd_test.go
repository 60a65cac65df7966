//go:build deploy

package deploy

import (
	"encoding/json"
	"strconv"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// systemEtcd runs the etcd on the PATH, and returns its URL. Debian 12's is 3.4.
func systemEtcd(t *testing.T, flags ...string) string {
	clients, peers := "http://"+testkit.FreeAddress(t), "http://"+testkit.FreeAddress(t)
	testkit.Run(t, nil, append([]string{
		"etcd", "--data-dir", t.TempDir(), "--listen-client-urls", clients, "--advertise-client-urls", clients,
		"--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, "--initial-cluster", "default=" + peers,
	}, flags...)...)
	awaitOK(t, clients+"/health")
	return clients
}

func TestAReplicaCanBeToldTheQuotaOfAnOldEtcd(t *testing.T) {
	t.Parallel()
	const quota = 64 << 20
	store := systemEtcd(t, "--quota-backend-bytes", strconv.Itoa(quota))
	replica := registrytest.Serve(t, "--etcd-endpoints", store, "--etcd-quota-bytes", "64MiB")
	reply, err := testkit.Get(t.Context(), replica.URL+"/v1/status")
	testkit.Check(t, err)
	var status struct{ Etcd engine.EtcdStatus }
	testkit.Check(t, json.Unmarshal([]byte(reply), &status))
	if status.Etcd.QuotaBytes != quota {
		t.Errorf("the quota of etcd %s is given as %d", status.Etcd.Version, status.Etcd.QuotaBytes)
	}
}
