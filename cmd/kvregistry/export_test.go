package main

import (
	"path/filepath"
	"strings"
	"testing"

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
