package agent_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/socket"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func startVLLM(t *testing.T, role engine.Role, replies recorded) *enginetest.Engine {
	return enginetest.Start(t, enginetest.Options{Role: role, Connector: engine.NIXL, Port: testkit.FreePort(t), Recorded: replies})
}

func nixlConfig(role engine.Role) string {
	kvRole := map[engine.Role]string{engine.Prefill: "kv_producer", engine.Decode: "kv_consumer"}[role]
	return fmt.Sprintf(`{"kv_connector": "NixlConnector", "kv_role": %q}`, kvRole)
}

func TestTheDigestIsOfWhatTheEngineDownloadsAsItStarts(t *testing.T) {
	fleet, _ := newFleet(t)
	cache := t.TempDir()
	enginetest.CacheModel(t, cache, "c1", "old")
	e := startVLLM(t, engine.Decode, recorded{})
	e.Unhealthy.Store(true)
	command := vllmCommand(t, "HF_HUB_CACHE="+cache, e.Port, nixlConfig(e.Role))
	dryRun := func() string {
		return fleet.Agent("d0", []string{"--dry-run"}, command).Await(`model.weights +(s1-bf16-\w+:\w+) +` + regexp.QuoteMeta(cache))
	}
	old := dryRun()
	agent := fleet.Agent("d0", nil, command)
	fleet.Await("d0", engine.Incomplete)
	enginetest.CacheModel(t, cache, "c2", "new")
	e.Unhealthy.Store(false)
	loaded := fleet.Await("d0", engine.Ready).Model.Weights
	if want := dryRun(); loaded != want || loaded == old {
		t.Errorf("registered %q, with %q before the download and %q after it", loaded, old, want)
	}
	enginetest.CacheModel(t, cache, "c3", "a later download")
	reportTo(t, agent, socket.Report{Engine: pluginOf(engine.Decode, engine.NIXL, 1, 0)})
	if got := fleet.Await("d0", engine.Ready, hasPluginSpec).Model.Weights; got != loaded {
		t.Errorf("with a plug-in it is %q, want %q", got, loaded)
	}
}

func TestAPluginNamesTheCheckpointBehindAStartScript(t *testing.T) {
	fleet, _ := newFleet(t)
	report := socket.Report{Engine: pluginOf(engine.Decode, engine.NIXL, 1, 0)}
	report.Checkpoint.Model = enginetest.WriteModel(t, t.TempDir(), "")
	reportTo(t, fleet.Agent("d0", []string{"--health-url", "none"}, stockCommand(t, "start-script")), report)
	if got := fleet.Await("d0", engine.Ready).Model.Weights; !strings.HasPrefix(got, "s1-") {
		t.Errorf("got %q", got)
	}
}

func TestEveryNodeHasAPrivateSocketUntilItsExit(t *testing.T) {
	t.Parallel()
	long := filepath.Join(t.TempDir(), strings.Repeat("d", 120))
	testkit.Check(t, os.Mkdir(long, 0o700))
	model := enginetest.WriteModel(t, t.TempDir(), "")
	for _, tmp := range []string{os.TempDir(), long, filepath.Join(long, "absent")} {
		env := []string{"TMPDIR=" + tmp, "KVREGISTRY_SERVER=http://" + testkit.FreeAddress(t)}
		command := stockCommand(t, "KVREGISTRY_PLUGINS=force sglang serve "+model+" --node-rank 1")
		agentCommand := []string{registrytest.Binary(t), "agent", "--name", "p0", "--boot-id", uuid.NewString(), "--"}
		agent := enginetest.Run(t, env, append(agentCommand, command...)...)
		path := agent.Await(socketLine)
		info, err := os.Stat(filepath.Dir(path))
		testkit.Check(t, err)
		if info.Mode().Perm() != 0o700 {
			t.Errorf("in %s the folder has the mode %v", tmp, info.Mode())
		}
		agent.Signal(syscall.SIGINT)
		agent.Wait()
		if _, err := os.Stat(filepath.Dir(path)); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s is left: %v", path, err)
		}
	}
}

func TestASidecarReadsTheCheckpointAtEachStartOfItsEngine(t *testing.T) {
	fleet, _ := newFleet(t)
	folder := enginetest.WriteModel(t, t.TempDir(), "old")
	e := startSGLang(t, engine.Decode, recorded{"model_path": folder})
	fleet.Agent("d0", []string{"--endpoint", e.URL()}, nil)
	first := fleet.Await("d0", engine.Ready)
	enginetest.WriteModel(t, folder, "new")
	e.SwitchRole(engine.Prefill)
	switched := fleet.Await("d0", engine.Ready, enginetest.After(first))
	e.Stop()
	fleet.Await("d0", engine.Down)
	enginetest.Start(t, e.Options)
	restarted := fleet.Await("d0", engine.Ready, enginetest.After(switched))
	if a, b, c := first.Model.Weights, switched.Model.Weights, restarted.Model.Weights; a == "" || b != a || c == a || c == "" {
		t.Errorf("got %q, %q after a switch of role, and %q after a restart", a, b, c)
	}
}

func TestGivenWeightsWin(t *testing.T) {
	fleet, _ := newFleet(t)
	e := startSGLang(t, engine.Decode, recorded{"model_path": enginetest.WriteModel(t, t.TempDir(), "")})
	fleet.Agent("d0", []string{"-f", testkit.WriteFile(t, t.TempDir(), "spec.yaml", "model: {weights: 'mine:1'}")}, sglangCommand(t, e))
	if s := fleet.Await("d0", engine.Ready); s.Model.Weights != "mine:1" || len(s.Warnings) > 0 {
		t.Errorf("got %+v", s)
	}
}
