package testcluster

import "syscall"

// childAttributes tie a child's life to its parent's. It gets a process group of
// its own, as the kernel hangs up on an orphaned group that has a frozen member.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
}
