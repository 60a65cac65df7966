//go:build !linux

package agent

import "syscall"

// family does nothing here: only Linux shows a process's descendants, and signals them when the agent dies.
type family struct{}

func newFamily(*syscall.SysProcAttr) *family { return &family{} }
func (*family) groups() []int                { return nil }
func (*family) tie(...int)                   {}
