//go:build stress

package stress

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/noise"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

// follow runs the commands under a heading of docs/operations.md, as they are written.
func follow(t *testing.T, heading, dir string, env ...string) {
	t.Helper()
	_, section, _ := strings.Cut(testkit.ReadFile(t, "../../docs/operations.md"), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	script := regexp.MustCompile("(?s)```sh\n(.*?)```").FindStringSubmatch(section)
	if script == nil {
		t.Fatalf("there are no commands under %q", heading)
	}
	cmd := exec.Command("bash", "-euo", "pipefail", "-c", script[1])
	cmd.Dir, cmd.Env = dir, append(env, "PATH="+filepath.Dir(registrytest.Binary(t))+":"+os.Getenv("PATH"))
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s%v: %s", script[1], err, out)
	}
}

func startEtcd(t *testing.T, flags ...string) *testcluster.Cluster {
	cluster, err := testcluster.Start(t.Context(), testcluster.Options{Members: 1, Direct: true, Flags: flags})
	testkit.Check(t, err)
	t.Cleanup(cluster.Close)
	return cluster
}

func TestTheManualMovesBacksUpAndRestoresDrains(t *testing.T) {
	cluster, dir := startEtcd(t), t.TempDir()
	old, next := serve(t), serve(t, "--etcd-endpoints", cluster.Members[0].Addr)
	running := noise.Boot{ID: uuid.NewString(), Lease: uuid.NewString()}
	old.put(quiet+"/engines/p", running)
	old.succeed(http.MethodPut, quiet+"/engines/p/drain", strings.NewReader(`{"sticky":true,"reason":"bad GPU"}`))
	comesBackDrained := func(b noise.Boot) {
		t.Helper()
		if reply := next.put(quiet+"/engines/p", b); !strings.Contains(reply, `"state":"draining","reason":"bad GPU"`) {
			t.Errorf("the engine is %s", reply)
		}
	}
	follow(t, "Move to an external etcd", dir, "OLD="+old.url, "NEW="+next.url)
	comesBackDrained(running)

	follow(t, "Back up", dir, "KVREGISTRY_SERVER="+next.url)
	testkit.Check(t, cluster.Wipe())
	testkit.Check(t, cluster.StartEtcd(t.Context()))
	testkit.Eventually(t, "the replica has seen the wipe", func() bool {
		return next.send(next.ctx, http.MethodGet, quiet+"/engines/p", nil).status == http.StatusNotFound
	})
	follow(t, "Restore, or start empty", dir, "KVREGISTRY_SERVER="+next.url)
	comesBackDrained(noise.Boot{})
}

func TestTheManualFreesAnEtcdThatWasNeverCompacted(t *testing.T) {
	cluster := startEtcd(t, "--quota-backend-bytes", "33554432")
	s, large := serve(t, "--etcd-endpoints", cluster.Members[0].Addr), noise.Boot{Payload: payload(mib)}
	recovered := func() {
		t.Helper()
		follow(t, "Looking after etcd", t.TempDir(), "KVREGISTRY_SERVER="+s.url, "ETCDCTL_ENDPOINTS="+cluster.Members[0].Addr)
		s.putWithRetries(noisy+"/engines/large", large)
	}
	testkit.Eventually(t, "the namespace has used its share", func() bool {
		return s.send(s.ctx, http.MethodPut, noisy+"/engines/large", large.Body()).limit() == "quota-bytes" && s.metric("store_bytes") > 24*mib
	})
	s.put(quiet+"/engines/p", noise.Boot{})
	recovered()

	// Another program fills the quota, so that etcd raises its alarm, and deletes its keys again.
	testkit.Check(t, cluster.FillQuota(t.Context()))
	testkit.Check(t, cluster.DeleteFiller(t.Context()))
	if r := s.send(s.ctx, http.MethodPut, quiet+"/engines/p", noise.Boot{}.Body()); r.status != http.StatusInsufficientStorage {
		t.Errorf("a full etcd answered %v", r)
	}
	recovered()
}
