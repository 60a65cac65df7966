//go:build deploy

package deploy

import (
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestSystemdUnitIsSoundAndItsCommandServes(t *testing.T) {
	t.Parallel()
	dir, listen := t.TempDir(), testkit.FreeAddress(t)
	unit := localize(t, testkit.ReadFile(t, "systemd/kvregistry.service"), "/usr/local/bin/kvregistry", registrytest.Binary(t),
		"=:7600", "="+listen, "/etc/kvregistry", dir, "/var/lib/kvregistry", filepath.Join(dir, "state"))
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
	secret, url := workerToken(t, dir), "http://"+listen
	service := testkit.Run(t, settings["Environment"], settings["ExecStart"]...)
	awaitOK(t, url+"/readyz")
	if status, _ := testkit.Send(t.Context(), http.MethodGet, url+"/v1/status", nil); status != http.StatusUnauthorized {
		t.Errorf("without a token: got %d", status)
	}
	if _, err := connect(t, url, secret).Status(t.Context()); err != nil {
		t.Error(err)
	}
	if code := service.Terminate(); code != 0 {
		t.Errorf("exited with %d", code)
	}
	if files, _ := filepath.Glob(filepath.Join(dir, "state", "*")); len(files) == 0 {
		t.Error("nothing is in the state directory")
	}
}
