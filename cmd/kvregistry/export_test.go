package main

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestAnExportCoversEveryNamespaceAndOnlyAWholeOneIsImported(t *testing.T) {
	old, dir := newShell(t), t.TempDir()
	old.publish("p", engine.Prefill, 1, "192.0.2.10")
	old.run(0, "cordon", "-n", "other", "192.0.2.11")
	file := filepath.Join(dir, "backup.json")
	old.with("KVREGISTRY_NAMESPACE=other").run(0, "export", file).remarks("engines: 1, cordons: 1")
	old.run(0, "export", "-n", "other").remarks("engines: 0, cordons: 1")
	old.run(1, "export", filepath.Join(dir, "absent", "backup.json")).remarks("writing the export")

	next, text := shellOn(t, registrytest.Start(t, registrytest.Options{})), testkit.ReadFile(t, file)
	next.run(1, "import", testkit.WriteFile(t, dir, "cut.json", text[:len(text)-20])).remarks("cut.json is not a whole export", "ends early")
	next.run(1, "import", testkit.WriteFile(t, dir, "typo.json", strings.Replace(text, `"prefill"`, `"prefil"`, 1))).remarks("engines[0], role")
	next.run(1, "import", file, "-n", "third").remarks("nothing of namespace third")
	next.run(0, "import", file, "--dry-run").prints("would change 2 of 2")
	next.run(0, "import", file, "-n", "other").prints("changed 1 of 1")
	next.start("\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"), "import", "-").wait().exited(0).prints("changed 1 of 2")
	next.run(0, "import", file).prints("changed 0 of 2")
}

func TestAnExportAfterAWipeKeepsTheBackup(t *testing.T) {
	old := newShell(t)
	old.run(0, "cordon", "192.0.2.11")
	file := filepath.Join(t.TempDir(), "backup.json")
	old.run(0, "export", file)
	backup := testkit.ReadFile(t, file)

	var unsettled registrytest.Options
	unsettled.Registry.Settle = time.Hour
	shellOn(t, registrytest.Start(t, unsettled)).run(1, "export", file).remarks("backup.json is kept", "unsettled")
	wiped := shellOn(t, registrytest.Start(t, registrytest.Options{}))
	wiped.run(1, "export", file).remarks("is empty")
	wiped.publish("p", engine.Prefill, 1, "192.0.2.10")
	wiped.run(1, "export", file).remarks("import it first")
	if testkit.ReadFile(t, file) != backup {
		t.Error("the backup has changed")
	}
	wiped.run(0, "import", file)
	wiped.run(0, "export", file).remarks("engines: 1, cordons: 1")

	// What an operator has lifted is no loss.
	wiped.run(0, "uncordon", "192.0.2.11")
	wiped.run(0, "export", file).remarks("cordons: 0")
}

func TestImportRefusesWhatNoRegistryWrote(t *testing.T) {
	sh := newShell(t)
	sh.run(1, "import", "/dev/zero").remarks("does not start as a JSON object")
	generation := fmt.Sprint(sh.publish("p", engine.Prefill, 1, "192.0.2.10").Generation)
	text := strings.Replace(sh.run(0, "export").stdout, generation, "9007199254740991", 1)
	sh.start(strings.ReplaceAll(text, `"p"`, `"q"`), "import", "-").wait().exited(1).remarks("later boots could not follow it")
}

func TestAnExportToATerminalEscapesControlCharactersAndStillImports(t *testing.T) {
	const reason = "\u009b2J\u202eold"
	sh := newShell(t)
	sh.run(0, "cordon", "192.0.2.11", "--reason", reason)
	shown := sh.with("COLUMNS=80").run(0, "export").stdout
	if strings.ContainsAny(shown, "\u009b\u202e") {
		t.Errorf("the terminal got %q", shown)
	}
	other := shellOn(t, registrytest.Start(t, registrytest.Options{}))
	other.start(shown, "import", "-").wait().exited(0)
	if exported := other.run(0, "export").stdout; !strings.Contains(exported, reason) {
		t.Errorf("the reason has changed: %q", exported)
	}
}
