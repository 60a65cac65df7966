package agent_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

const socketLine = `KVREGISTRY_AGENT=(\S+)\n`

// askWeights does as a plug-in.
func askWeights(t *testing.T, socket string) string {
	t.Helper()
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	reply, err := (&http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}).Get("http://localhost/weights")
	testkit.Check(t, err)
	defer reply.Body.Close()
	var body struct{ Weights *string }
	if err := json.NewDecoder(reply.Body).Decode(&body); err != nil || body.Weights == nil || reply.StatusCode != http.StatusOK {
		t.Fatalf("got %s, %+v and %v", reply.Status, body, err)
	}
	return *body.Weights
}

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
	if got := askWeights(t, agent.Await(socketLine)); got != loaded {
		t.Errorf("a plug-in is told %q, want %q", got, loaded)
	}
}

func TestUnknownWeightsStayUnknownForTheEnginesLife(t *testing.T) {
	fleet, _ := newFleet(t)
	cache := t.TempDir()
	e := startVLLM(t, engine.Decode, recorded{})
	e.Unhealthy.Store(true)
	socket := fleet.Agent("d0", nil, vllmCommand(t, "HF_HUB_CACHE="+cache, e.Port, nixlConfig(e.Role))).Await(socketLine)
	first := askWeights(t, socket)
	enginetest.CacheModel(t, cache, "c1", "")
	e.Unhealthy.Store(false)
	if s := fleet.Await("d0", engine.Ready); first != "" || askWeights(t, socket) != "" || s.Model.Weights != "" || len(s.Warnings) > 0 {
		t.Errorf("a plug-in was told %q, and the agent registered %+v", first, s)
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
		agentCommand := []string{registrytest.Binary(t), "agent", "--name", "p0", "--boot-id", pluginBoots[0], "--"}
		agent := enginetest.Run(t, env, append(agentCommand, command...)...)
		socket := agent.Await(socketLine)
		info, err := os.Stat(filepath.Dir(socket))
		testkit.Check(t, err)
		if got := askWeights(t, socket); info.Mode().Perm() != 0o700 || !strings.HasPrefix(got, "s1-") {
			t.Errorf("in %s the folder has the mode %v, and the answer is %q", tmp, info.Mode(), got)
		}
		agent.Signal(syscall.SIGINT)
		agent.Wait()
		if _, err := os.Stat(filepath.Dir(socket)); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s is left: %v", socket, err)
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
