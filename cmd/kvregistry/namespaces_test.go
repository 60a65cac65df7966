package main

import (
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/token"
)

// newTeams returns a shell whose token covers team-a and team-b, and a way to publish there and in others.
func newTeams(t *testing.T) (*shell, func(namespace string) *shell) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "tokens.yaml")
	add := func(name string, namespaces ...string) string {
		secret, err := token.Add(file, api.Grant{Name: name, Role: api.Admin, Namespaces: namespaces})
		testkit.Check(t, err)
		return secret
	}
	teams, root := add("teams", "team-a", "team-b"), add("root", "*")
	sh := shellOn(t, registrytest.Start(t, registrytest.Options{TokenFile: file}))
	return sh.with("KVREGISTRY_TOKEN=" + teams), func(namespace string) *shell {
		in := sh.with("KVREGISTRY_TOKEN="+root, "KVREGISTRY_NAMESPACE="+namespace)
		fleet := *sh.fleet
		fleet.Client = enginetest.Connect(t, client.Options{Servers: []string{sh.registry.URL}, Token: root}).In(namespace)
		in.fleet = &fleet
		return in
	}
}

func TestAllNamespacesAreThoseOfTheToken(t *testing.T) {
	sh, in := newTeams(t)
	sh.run(2, "doctor", "-A").remarks("no engine in any namespace")
	in("team-b").publish("e", engine.Prefill, 1, "node-1")
	in("team-a").publish("e", engine.Both, 1, "node-1")
	in("secret").publish("hidden", engine.Prefill, 1, "node-1")

	sh.run(0, "ls", "-A").prints(`\ANAMESPACE +NAME`, `^team-a +e +both [^!]*$`, `^team-b +e +prefill .*! model_cannot_serve`)
	sh.run(0, "ls", "-A", "-o", "name").printsOnly("team-a/e", "team-b/e")
	sh.run(1, "doctor", "-A").
		prints(`\ACRITICAL model_cannot_serve\n  - team-b: org/model cannot serve.*\n.*kvregistry events -n team-b.*\n\n`)
	sh.run(1, "doctor", "-A", "-o", "json").prints(`"namespace": "team-b"`, `"namespace": "team-a"`)
	sh.run(0, "events", "-A").prints(`\A.* started +team-b/e .*\n.* started +team-a/e .*\n\z`)
	sh.run(0, "events", "-A", "-o", "json").prints(`"engine":"e".*"namespace":"team-a"`)
	for _, args := range [][]string{{"ls", "-A", "-n", "team-a"}, {"ls", "-A", "--pairs-with", "e"}} {
		sh.run(2, args...)
	}
	in("team-a").run(0, "ls", "-A", "-o", "name").printsOnly("secret/hidden", "team-a/e", "team-b/e")
	sh.with("KVREGISTRY_LS_ALL_NAMESPACES=true").run(0, "ls", "-n", "team-a", "-o", "name").printsOnly("e")
}

func TestAHostIsCordonedAndUncordonedInAllNamespaces(t *testing.T) {
	sh, in := newTeams(t)
	held := map[string]*engine.Registration{}
	for _, namespace := range []string{"team-a", "team-b"} {
		in(namespace).publish("e", engine.Both, 1, "node-1", func(r *engine.Registration) { r.WatchesWork, held[namespace] = true, r })
	}
	in("team-b").publish("spare", engine.Both, 1, "node-2")
	sh.run(0, "cordon", "-A", "node-1", "--dry-run").prints(`would drain team-a/e\nwould drain team-b/e`)
	if tr := sh.run(1, "cordon", "-A", "node-1").remarks("without team-a/e", "nothing was cordoned"); strings.Contains(tr.stderr, "team-b") {
		t.Errorf("team-b has a spare, but %v", tr)
	}
	waiting := sh.start("", "cordon", "-A", "node-1", "--yes", "--wait").await("team-b/e is draining")
	for namespace, r := range held {
		s, _, err := in(namespace).fleet.Get(t.Context(), "e")
		testkit.Check(t, err)
		r.IdleForDrain = s.DrainingSince()
		_, err = in(namespace).fleet.Publish(t.Context(), "e", r)
		testkit.Check(t, err)
	}
	waiting.wait().exited(0).remarks("no work is left")

	in("vacant").run(0, "cordon", "node-1")
	in("default").run(0, "uncordon", "-A", "node-1").prints(`team-a/e is ready`, `team-b/e is ready`)
	in("vacant").run(0, "events").prints(`uncordoned +node-1`)
}

func TestFollowingAllNamespacesFindsNewOnesAndTellsOfAnOutageOnce(t *testing.T) {
	_, in := newTeams(t)
	sh := in("team-a")
	sh.publish("e", engine.Both, 1, "node-1")
	following := sh.start("", "events", "-A", "--follow").await("team-a/e")
	in("late").publish("e", engine.Both, 1, "node-1")
	following.await("late/e")
	sh.awaitRoster()
	sh.registry.Restart()
	following.await("outage")
	sh.run(0, "evict", "e")
	following.await("evicted").signal(syscall.SIGINT).exited(0).
		prints(`\A(.*started.*\n){2}.* outage +the registry  for \d+s: no replica ran\n.*evicted.*\n\z`)
}

func (sh *shell) awaitRoster() {
	testkit.Eventually(sh, "the replica is in the roster", func() bool { return strings.Contains(sh.registry.Log(), "joined the roster") })
}

func TestAnEnginesCordonAndAWorkerlessEnginesHostAreShown(t *testing.T) {
	sh := newShell(t)
	sh.publish("d", engine.Decode, 1, "", func(r *engine.Registration) { r.Workerless, r.Workers = true, nil })
	sh.run(0, "ls").prints(`^d .* d\.example `)
	sh.run(0, "cordon", "d.example", "--yes")
	sh.run(0, "events", "--engine", "d").prints(`cordoned +d\.example`)
	sh.run(0, "events", "--since", "8d").remarks("are no longer kept")
}

func TestExplainNamesTheEarlierBootOfAnAddress(t *testing.T) {
	sh := newShell(t)
	old := sh.publish("p", engine.Prefill, 2, "10.0.1.12")
	sh.publish("p", engine.Prefill, 2, "10.0.1.13")
	sh.publish("d", engine.Decode, 2, "10.0.1.20")
	sh.run(1, "explain", "10.0.1.12:5601:", "d.example:8000/v1/completions").
		prints(`is an address of an earlier boot of p: ` + old.BootID[:8])
}
