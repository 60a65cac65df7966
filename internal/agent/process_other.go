//go:build !linux

package agent

import "syscall"

// endWithAgent does nothing here: only Linux can signal a process when its parent dies.
func endWithAgent(*syscall.SysProcAttr) (tieGroup func(group int)) { return func(int) {} }
