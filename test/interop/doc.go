// Package interop tests the agent and the feeds against the real routers, and the
// engines' own bootstrap servers. Its Makefile installs them and sets the build tag.
package interop
