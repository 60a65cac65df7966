package demo

import "syscall"

// childAttributes keep Ctrl-C from the children, which the demo ends itself, and
// end them even if the demo is killed.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
