//go:build !linux

package testkit

import (
	"fmt"
	"syscall"
)

// Only Linux can tie a child's life to its parent's.
func childAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

// LoopbackOnly needs Linux's network namespaces.
func LoopbackOnly() { fmt.Println(noNamespace) }
