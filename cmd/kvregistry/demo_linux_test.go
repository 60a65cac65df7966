package main

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// demoShell has no registry, and variables that would break a server that inherited them.
func demoShell(t *testing.T) (sh *shell, tmp string) {
	t.Parallel()
	tmp = t.TempDir()
	return &shell{T: t, env: []string{"TMPDIR=" + tmp, "KVREGISTRY_TOKENS=absent", "KVREGISTRY_NAMESPACE=other", "KVREGISTRY_NAME=other"}}, tmp
}

// demoProcesses counts the processes that inherited the demo's temporary directory.
func demoProcesses(tmp string) (n int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/environ")
	for _, path := range paths {
		if environ, _ := os.ReadFile(path); strings.Contains(string(environ), "TMPDIR="+tmp+"\x00") {
			n++
		}
	}
	return n
}

func checkDemoLeftNothing(t *testing.T, tmp string) {
	t.Helper()
	if files, _ := os.ReadDir(tmp); len(files) > 0 || demoProcesses(tmp) > 0 {
		t.Errorf("the demo left %d processes, and the files %v", demoProcesses(tmp), files)
	}
}

func TestDemoShowsARestartAndCleansUp(t *testing.T) {
	sh, tmp := demoShell(t)
	story := sh.run(0, "demo").prints("stand-ins", `\d+ ms  router +prefill-0 boot \w+ is down: superseded`, "refused: superseded", "is down: expired")
	var addresses []string
	for _, match := range regexp.MustCompile(`decoder +(tp|drops).* at (0x\w+)`).FindAllStringSubmatch(story.stdout, -1) {
		addresses = append(addresses, match[2])
	}
	if len(addresses) != 4 || addresses[0] != addresses[1] || addresses[2] != addresses[3] {
		t.Errorf("the decoder should read and then drop two addresses: %v", story)
	}
	checkDemoLeftNothing(t, tmp)
}

func TestDemoKeepsAChangingFleet(t *testing.T) {
	sh, tmp := demoShell(t)
	demo := sh.start("", "demo", "--keep").await("prefill-1 restarts")
	user := &shell{T: t, env: []string{regexp.MustCompile(`KVREGISTRY_SERVER=\S+`).FindString(demo.transcript().stdout)}}
	testkit.Eventually(t, "the fleet is up and has restarted an engine", func() bool {
		return len(strings.Fields(user.run(0, "ls", "--state", "all", "-o", "name").stdout)) == 8 &&
			regexp.MustCompile("superseded|expired").MatchString(user.run(0, "describe", "prefill-1").stdout)
	})
	user.run(0, "ls", "--state", "all").prints(`^ds-decode-1 +decode +incomplete`, `^prefill-canary .*@47719a2`)
	user.run(0, "ls", "--pairs-with", "prefill-canary").printsOnly()
	demo.signal(syscall.SIGINT).exited(0)
	checkDemoLeftNothing(t, tmp)
}

func TestAKilledDemoTakesItsProcessesWithIt(t *testing.T) {
	sh, tmp := demoShell(t)
	demo := sh.start("", "demo", "--keep").await("2. Kill")
	if n := demoProcesses(tmp); n < 3 {
		t.Fatalf("found only %d processes of a running demo", n)
	}
	demo.signal(syscall.SIGKILL)
	testkit.Eventually(t, "the processes are gone", func() bool { return demoProcesses(tmp) == 0 })
}

func TestDemoSaysWhyItsRegistryDidNotStart(t *testing.T) {
	sh, tmp := demoShell(t)
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	testkit.Check(t, err)
	defer taken.Close()
	sh.run(1, "demo", "--listen", fmt.Sprint(taken.Addr())).remarks("did not start", "in use")
	checkDemoLeftNothing(t, tmp)
}
