//go:build deploy

package deploy

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cert"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestSystemdUnitIsSoundAndItsCommandServes(t *testing.T) {
	t.Parallel()
	dir, credentials, listen := t.TempDir(), t.TempDir(), testkit.FreeAddress(t)
	unit := localize(t, testkit.ReadFile(t, "systemd/kvregistry.service"), "/usr/local/bin/kvregistry", registrytest.Binary(t),
		"=:7600", "="+listen, "/etc/kvregistry", dir, "/var/lib/kvregistry", filepath.Join(dir, "state"),
		"/run/credentials/kvregistry.service", credentials)
	// It only warns of an unknown key, so any word about this unit is a failure.
	out, err := exec.Command("systemd-analyze", "verify", testkit.WriteFile(t, dir, "kvregistry.service", unit)).CombinedOutput()
	if err != nil || strings.Contains(string(out), "kvregistry.service") {
		t.Errorf("systemd-analyze: %v\n%s", err, out)
	}

	settings := map[string][]string{}
	for line := range strings.Lines(unit) {
		key, value, _ := strings.Cut(line, "=")
		settings[key] = append(settings[key], strings.Fields(value)...)
	}
	_, err = cert.Issue(filepath.Join(dir, "tls"), nil, time.Now().AddDate(1, 0, 0))
	testkit.Check(t, err)
	name, source, _ := strings.Cut(settings["LoadCredential"][0], ":")
	testkit.WriteFile(t, credentials, name, testkit.ReadFile(t, source))
	options := client.Options{Servers: []string{"https://" + listen}, CACert: filepath.Join(dir, "tls", cert.CACert)}
	secret := workerToken(t, dir)
	service := testkit.Run(t, settings["Environment"], settings["ExecStart"]...)
	service.Await("listening")
	if _, err := enginetest.Connect(t, options).Status(t.Context()); engine.CodeOf(err) != engine.CodeUnauthenticated {
		t.Errorf("without a token: got %v", err)
	}
	options.Token = secret
	if _, err := enginetest.Connect(t, options).Status(t.Context()); err != nil {
		t.Error(err)
	}
	if code := service.Terminate(); code != 0 {
		t.Errorf("exited with %d", code)
	}
	if files, _ := filepath.Glob(filepath.Join(dir, "state", "*")); len(files) == 0 {
		t.Error("nothing is in the state directory")
	}
}
