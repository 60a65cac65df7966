//go:build deploy

package deploy

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/noise"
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

func TestOneNamespaceCannotFillAnEtcdThatDoesNotReportItsQuota(t *testing.T) {
	t.Parallel()
	store := systemEtcd(t, "--quota-backend-bytes", strconv.Itoa(32<<20))
	replica := registrytest.Serve(t, "--etcd-endpoints", store, "--etcd-quota-bytes", "32MiB")
	testkit.Eventually(t, "the replica knows the quota", func() bool {
		metrics, _ := testkit.Get(t.Context(), replica.URL+"/metrics")
		return strings.Contains(metrics, "kvregistry_store_quota_bytes 3.3554432e+07")
	})
	register := func(namespace string, number int, boot noise.Boot) (int, string) {
		url := fmt.Sprintf("%s/v1/namespaces/%s/engines/prefill-%d", replica.URL, namespace, number)
		body, err := io.ReadAll(boot.Body())
		testkit.Check(t, err)
		return testkit.Send(t.Context(), http.MethodPut, url, json.RawMessage(body))
	}

	large := noise.Boot{Payload: base64.StdEncoding.EncodeToString(make([]byte, 1<<20))}
	status, reply := http.StatusOK, ""
	for i := 0; i < 64 && status == http.StatusOK; i++ {
		status, reply = register("hoarder", i, large)
	}
	if status != http.StatusInsufficientStorage || !strings.Contains(reply, "the share of namespace hoarder") {
		t.Errorf("the hoarder's last reply is %d %.300s", status, reply)
	}
	if status, reply := register("quiet", 0, noise.Boot{}); status != http.StatusOK {
		t.Errorf("another namespace gets %d %s", status, reply)
	}
}
