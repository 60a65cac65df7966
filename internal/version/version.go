// Package version says which build of kvregistry this is.
package version

import "runtime/debug"

// stamped is set by the linker in `make dist`.
var stamped string

// String returns the release's version, the module's, or "devel".
func String() string {
	if stamped != "" {
		return stamped
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
