//go:build compat

// Package compat checks today's tree against each release, which it builds from git
// history: programs written for a release still work, and what it stored opens whole.
package compat

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

// release is a commit that users may depend on.
type release struct {
	commit string
	// packages are its public Go packages.
	packages []string
	// source and binary are under bin/compat, where they are kept between runs.
	source, binary string
}

// releases gets a line with each release. None is ever removed.
func releases() []release {
	return []release{
		{commit: "6b6b581", packages: []string{"engine", "plan", "client"}},
	}
}

func eachRelease(t *testing.T, test func(*testing.T, release)) {
	for _, r := range releases() {
		t.Run(r.commit, func(t *testing.T) {
			r.source = filepath.Join(root(t), "bin", "compat", r.commit, "source")
			if _, err := os.Stat(r.source); err != nil {
				r.extract(t)
			}
			r.binary = r.build(t, "kvregistry", "./cmd/kvregistry")
			test(t, r)
		})
	}
}

// extract unpacks beside the source directory and renames, so that a run that is cut short leaves no half tree.
func (r release) extract(t *testing.T) {
	if exec.Command("git", "cat-file", "-e", r.commit+"^{commit}").Run() != nil {
		t.Fatalf("git does not find release %s. In a shallow clone, run `git fetch --unshallow` first", r.commit)
	}
	archive, partial := filepath.Join(t.TempDir(), "source.tar"), r.source+".partial"
	testkit.Check(t, errors.Join(os.RemoveAll(partial), os.MkdirAll(partial, 0o755)))
	tool(t, root(t), "git", "archive", "--output", archive, r.commit)
	tool(t, partial, "tar", "-xf", archive)
	testkit.Check(t, os.Rename(partial, r.source))
}

// build compiles a package or a file inside the release's module.
func (r release) build(t *testing.T, name, target string) string {
	path, err := testkit.Build(filepath.Join("compat", r.commit, name), target, "-C", r.source)
	testkit.Check(t, err)
	return path
}

func root(t *testing.T) string {
	dir, err := testkit.Root()
	testkit.Check(t, err)
	return dir
}

// tool returns the standard output of git, go or the like, which need the user's own environment.
func tool(t *testing.T, dir string, command ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%q: %v\n%s", command, err, &stderr)
	}
	return string(out)
}

// output runs a command to its end, and fails the test unless it exits with 0.
func output(t *testing.T, env []string, command ...string) string {
	t.Helper()
	child := testkit.Run(t, env, command...)
	if code := child.Wait(); code != 0 {
		t.Fatalf("%q exited with %d", command, code)
	}
	return child.Output()
}

// serve starts a binary's server, and returns once it listens.
func serve(t *testing.T, binary, dataDir string, flags ...string) (*testkit.Child, server) {
	command := []string{binary, "serve", "--listen", "127.0.0.1:0", "--data-dir", dataDir, "--settle", "0s"}
	child := testkit.Run(t, nil, append(command, flags...)...)
	return child, server{t: t, url: child.Await(`"url":"([^"]+)".*"listening"`)}
}
