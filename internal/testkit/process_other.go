//go:build !linux

package testkit

import (
	"log"
	"syscall"
)

// Only Linux can tie a child's life to its parent's.
func childAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

// LoopbackOnly needs Linux's network namespaces.
func LoopbackOnly() { log.Fatal(noNamespace) }
