package agent

import "syscall"

// endWithParent keeps an engine from outliving a killed agent, unregistered and
// in the way of its successor.
func endWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = syscall.SIGTERM }
