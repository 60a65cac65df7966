package main

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// rankFile is the YAML of one process of an engine.
func rankFile(tp, rank, ttl int, host string) string {
	return fmt.Sprintf(`role: Prefill
ttl_seconds: %d
model: {name: org/model, revision: 0123456}
parallel: {tp: %d}
workers:
  - {rank: {tp: %d}, host: %s, ports: {rpc: 5600}, kv_base_addrs: [0xffffffffffffffff]}
`, ttl, tp, rank, host)
}

func TestRegisterHoldsTheLeaseUntilItIsStopped(t *testing.T) {
	sh := newShell(t)
	path := testkit.WriteFile(t, t.TempDir(), "p.yaml", "\ufeff"+strings.ReplaceAll("name: p\n"+rankFile(1, 0, 10, "192.0.2.1"), "\n", "\r\n"))
	first := sh.start("", "register", "-f", path).await("is ready")
	sh.run(0, "get", "p").prints(`^State: +ready$`, `org/model@0123456`)
	sh.run(0, "get", "p", "--workers", "-o", "json").prints(`"0xffffffffffffffff"`)

	second := sh.start("", "register", "-f", path).await("is ready")
	first.wait().exited(1).remarks("superseded", "kvregistry describe")
	second.signal(syscall.SIGTERM).exited(0)
	sh.run(0, "get", "p").prints(`^State: +down \(stopped\)$`)
}

func TestRegisterStartsWhileTheRegistryIsAway(t *testing.T) {
	sh := newShell(t)
	sh.registry.Stop()
	job := sh.start(rankFile(1, 0, 10, "192.0.2.1"), "register", "p", "-f", "-").await("retrying")
	sh.run(1, "ls").remarks("unavailable", sh.registry.URL, "kvregistry serve")
	sh.registry.Restart()
	job.await("is ready")
}

func TestRegisterRefusesBadFilesByName(t *testing.T) {
	sh := newShell(t)
	sh.start(rankFile(1, 0, 10, "0.0.0.0"), "register", "p", "-f", "-").wait().exited(1).remarks(`workers[0].host is "0.0.0.0"`)
	sh.start(rankFile(1, 0, 10, "192.0.2.1"), "register", "-f", "-").wait().exited(2).remarks("give the engine's name")
	sh.run(1, "register", "p", "-f", "absent.yaml").remarks("absent.yaml")
	sh.run(2, "register", "p").remarks("-f FILE")
	sh.run(0, "ls", "--state", "all").printsOnly()
}

func TestRegisterTakesAnAgentsIdentityOnlyForItsEngine(t *testing.T) {
	bootID := uuid.NewString()
	sh := newShell(t).with("KVREGISTRY_NAME=own", "KVREGISTRY_BOOT_ID="+bootID)
	sh.start(rankFile(1, 0, 10, "192.0.2.1"), "register", "-f", "-").await("own is registered as boot " + bootID)
	sh.start("name: other\n"+rankFile(1, 0, 10, "192.0.2.2"), "register", "-f", "-")
	if other := sh.fleet.Await("other", engine.Ready); other.BootID == bootID {
		t.Error("another engine took the agent's boot id")
	}
}

func TestOneOfEightProcessesIsKilled(t *testing.T) {
	sh := newShell(t)
	var ranks []*job
	bootID := uuid.NewString()
	for rank := range 8 {
		ttl := 60
		if rank == 5 {
			ttl = 4
		}
		ranks = append(ranks, sh.start(rankFile(8, rank, ttl, "192.0.2.1"), "register", "p", "-f", "-", "--boot-id", bootID))
	}
	sh.fleet.Await("p", engine.Ready)
	watch := sh.start("", "watch").await("p  ready")

	ranks[5].signal(syscall.SIGKILL)
	watch.await("p  incomplete (missing tp=5)")
	sh.run(0, "ls", "--state", "ready").printsOnly()
	sh.run(0, "describe", "p").prints(`^  tp=5 +MISSING$`, `^  tp=6 +ready +192.0.2.1 +\d+s of 60s +rpc=5600$`)

	sh.start(rankFile(8, 5, 60, "192.0.2.2"), "register", "p", "-f", "-", "--boot-id", bootID).await("is ready")
	watch.signal(syscall.SIGINT).exited(0)
}

func TestDescribeShowsTwoBootsThatEachHaveHalfTheRanks(t *testing.T) {
	sh := newShell(t)
	watch := sh.start("", "watch", "-o", "json").await("connected")
	a, b := uuid.NewString(), uuid.NewString()
	first := sh.start(rankFile(2, 0, 10, "node-a"), "register", "p", "-f", "-", "--boot-id", a).await("is incomplete")
	sh.start(rankFile(2, 1, 60, "node-b"), "register", "p", "-f", "-", "--boot-id", b).await("is incomplete")
	first.wait().exited(1).remarks("superseded")

	sh.run(0, "describe", "p").prints(
		`^State: +incomplete \(missing tp=0\)$`,
		`^  `+b[:8]+` .* current +node-b$`,
		`^  `+a[:8]+` .* superseded by `+b[:8]+` +node-a$`,
		`give them all one boot id`)
	events := watch.await("node-b").signal(syscall.SIGTERM).exited(0).prints(
		`\A\{"event":"engine".*` + a + `.*\n\{"event":"down".*` + a + `.*\n\{"event":"engine".*` + b + `.*\n\z`)
	if strings.Contains(events.stdout, `"ready"`) {
		t.Errorf("the engine was ready at some time: %v", events)
	}
}
