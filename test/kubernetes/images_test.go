//go:build kubernetes

package kubernetes

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// imageDir is a container's whole PATH.
const imageDir = "/opt/image"

// imageVariables are those by which the manual names images.
var imageVariables = map[string]string{
	"REGISTRY_IMAGE": "kvregistry", "ENGINE_IMAGE": "engine", "EPP_IMAGE": "epp", "SIDECAR_IMAGE": "pd-sidecar", "ENVOY_IMAGE": "envoy",
}

// image stands in for a container's image, with programs of this machine.
type image struct {
	entrypoint []string
	// programs are by their name in imageDir, and needs are the directories that they run from.
	programs map[string]string
	needs    []string
}

func images(t *testing.T) map[string]image {
	onPath := func(name string) string {
		path, err := exec.LookPath(name)
		testkit.Check(t, err)
		return path
	}
	withPython := func(venv string) []string {
		prefix, err := exec.Command(filepath.Join(venv, "bin/python"), "-c", "import sys; print(sys.base_prefix)").Output()
		testkit.Check(t, err)
		return []string{venv, strings.TrimSpace(string(prefix))}
	}
	only := func(name, path string, needs ...string) image {
		return image{[]string{name}, map[string]string{name: path}, needs}
	}
	routers, envoy, standIn := inRepository(t, "test/interop/.venv"), inRepository(t, "test/engines/.venv"), inRepository(t, "bin/standin")
	python := testkit.WriteFile(t, t.TempDir(), "python3", fmt.Sprintf(
		"#!/usr/bin/sh\n[ $2 != sglang.launch_server ] || exec %s/stand-in/python3 \"$@\"\nexec %s/bin/python \"$@\"\n", imageDir, routers))
	testkit.Check(t, os.Chmod(python, 0o755))
	return map[string]image{
		"kvregistry": only("kvregistry", registrytest.Binary(t)),
		"epp":        only("epp", onPath("epp")),
		"pd-sidecar": only("pd-sidecar", onPath("pd-sidecar")),
		"envoy":      only("envoy", filepath.Join(envoy, "bin/envoy"), withPython(envoy)...),
		"engine": {needs: withPython(routers), programs: map[string]string{
			"kvregistry": registrytest.Binary(t), "python3": python, "stand-in/python3": standIn, "vllm": standIn,
			"vllm-router": filepath.Join(routers, "bin/vllm-router"),
		}},
	}
}
