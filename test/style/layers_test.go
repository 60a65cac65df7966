package style

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

const module = "github.com/kvregistry/kvregistry/"

func TestPublicPackagesDependOnNoLayerAboveThem(t *testing.T) {
	server := []string{module + "internal/server", module + "internal/cli"}
	http := append([]string{module + "api", "github.com/labstack"}, server...)
	store := append([]string{module + "registry", module + "lease", "go.etcd.io"}, http...)
	for pkg, forbidden := range map[string][]string{
		"api": server, "registry": http, "lease": http, "client": store, "engine": store, "plan": store,
	} {
		deps, err := exec.CommandContext(t.Context(), "go", "list", "-deps", module+pkg).Output()
		testkit.Check(t, err)
		for dep := range strings.FieldsSeq(string(deps)) {
			for _, layer := range forbidden {
				if strings.HasPrefix(dep+"/", layer+"/") {
					t.Errorf("%s depends on %s", pkg, dep)
				}
			}
		}
	}
}
