package agent_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestAsPID1TheAgentReapsOrphansAndTakesSignals(t *testing.T) {
	fleet, registry := newFleet(t)
	// A zombie still takes signal 0, so the loop ends only when the orphan is reaped.
	script := `orphan=$(sleep 0.1 >/dev/null & echo $!); while kill -0 $orphan 2>/dev/null; do sleep 0.05; done
		echo "reaped under $PPID"; exec sleep 600`
	out, err := os.Create(filepath.Join(t.TempDir(), "output"))
	testkit.Check(t, err)
	defer out.Close()
	args := append(decoder("--name", "d0", "--server", registry.URL, "--drain-delay", "100ms", "--"), shell(script)...)
	// testkit cannot start a process in a namespace of its own.
	cmd := exec.Command(registrytest.Binary(t), append([]string{"agent"}, args...)...)
	cmd.Stdout, cmd.Env = out, []string{"PATH=" + os.Getenv("PATH")}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWPID | syscall.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
	}
	if err := cmd.Start(); errors.Is(err, os.ErrPermission) || errors.Is(err, syscall.ENOSPC) {
		t.Skipf("this system allows no PID namespace: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = cmd.Process.Kill() }()
	fleet.Await("d0", engine.Ready)
	testkit.Eventually(t, "the orphan is reaped", func() bool {
		return strings.Contains(testkit.ReadFile(t, out.Name()), "reaped under 1\n")
	})
	_ = cmd.Process.Signal(syscall.SIGTERM)
	fleet.Await("d0", engine.Down, because("stopped"))
	_ = cmd.Wait()
	if cmd.ProcessState.ExitCode() != 143 {
		t.Errorf("the agent ended with %v, want 143", cmd.ProcessState)
	}
}

func TestTheEngineDoesNotOutliveAKilledAgent(t *testing.T) {
	fleet, _ := newFleet(t)
	o := enginetest.NewOptions(t, engine.Decode, engine.NIXL)
	agent := fleet.Agent("d0", o.Flags(), enginetest.Command(o))
	fleet.Await("d0", engine.Ready)
	agent.Signal(syscall.SIGKILL)
	agent.Await("engine got SIGTERM")
}

func TestAnEngineBehindAScriptDoesNotOutliveAKilledAgent(t *testing.T) {
	fleet, _ := newFleet(t)
	agent := fleet.Agent("d0", decoder(), behindScript)
	agent.Await("started")
	fleet.Await("d0", engine.Ready)
	agent.Signal(syscall.SIGKILL)
	agent.Await("engine stopped in order")
}

func TestChildrenThatLeaveTheProcessGroupEndWithTheAgent(t *testing.T) {
	for how, sig := range map[string]syscall.Signal{
		"a crash": syscall.SIGUSR1, "a stop": syscall.SIGTERM, "a killed agent": syscall.SIGKILL,
	} {
		t.Run(how, func(t *testing.T) {
			fleet, _ := newFleet(t)
			v, o := newVLLMFront(t), enginetest.NewOptions(t, engine.Decode, engine.NIXL)
			script := shell(`trap 'exit 1' USR1; setsid timeout 100 "$@" 100<&- & true`+idle, enginetest.Command(o)...)
			script[0] = "bash"
			agent := fleet.Agent("d0", decoder("--endpoint", v.URL, "--drain-delay", "0s"), script)
			agent.Await("engine pid")
			v.awaitScrapes(t)
			agent.Signal(sig)
			agent.Wait()
			testkit.Eventually(t, "the child's port is closed", func() bool { return enginetest.Served(o.URL()) < 0 })
		})
	}
}

func TestAProcessThatAShellLeftTheAgentIsNotTheEngines(t *testing.T) {
	_, registry := newFleet(t)
	agent := append([]string{registrytest.Binary(t), "agent"}, decoder("--name", "d0", "--server", registry.URL, "--", "true")...)
	p := enginetest.Run(t, nil, shell(`setsid sh -c 'while kill -0 $PPID; do sleep 0.05; done; echo outlived' & exec "$@"`, agent...)...)
	p.Await("the engine has exited(?s).*outlived")
}
