package testcluster

import "github.com/kvregistry/kvregistry/internal/testkit"

// Root is testkit.Root.
func Root() (string, error) { return testkit.Root() }

// Build is testkit.Build.
func Build(name, pkg string, flags ...string) (string, error) {
	return testkit.Build(name, pkg, flags...)
}
