package testkit

import (
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// childAttributes tie a child's life to its parent's. It gets a process group of
// its own, as the kernel hangs up on an orphaned group that has a frozen member.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
}

// LoopbackOnly runs this program again in a network namespace that has only
// loopback, so that third-party programs can neither reach the network nor be
// reached. It exits if no namespace can be made. Call it first in main or TestMain.
func LoopbackOnly() {
	interfaces, err := net.Interfaces()
	if err != nil {
		log.Fatal(err)
	}
	if !slices.ContainsFunc(interfaces, func(i net.Interface) bool { return i.Flags&(net.FlagUp|net.FlagLoopback) == net.FlagUp }) {
		if err := raiseLoopback(); err != nil {
			log.Fatalf("bringing up loopback: %v", err)
		}
		return
	}
	runtime.LockOSThread() // The child dies with this thread.
	defer runtime.UnlockOSThread()
	for _, attributes := range []*syscall.SysProcAttr{{Cloneflags: syscall.CLONE_NEWNET}, {
		Cloneflags:  syscall.CLONE_NEWNET | syscall.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}} {
		attributes.Pdeathsig = syscall.SIGKILL
		cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
		cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = os.Stdout, os.Stderr, attributes
		if cmd.Start() == nil {
			fmt.Println("running in a loopback-only network namespace")
			_ = cmd.Wait()
			os.Exit(cmd.ProcessState.ExitCode())
		}
	}
	log.Fatal(noNamespace)
}

// raiseLoopback is `ip link set lo up`, as a new namespace has it down.
func raiseLoopback() error {
	if lo, err := net.InterfaceByName("lo"); err != nil || lo.Flags&net.FlagUp != 0 {
		return err
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, _ := unix.NewIfreq("lo") // It fails only on a long name.
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}
