// Package interop tests the agent and the feeds against the real routers, and the
// engines' own bootstrap servers. `make test-interop` installs them and sets the build tag.
package interop
