package agent

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// family is the engine's processes. They stay the agent's descendants, whichever group or session they move to.
type family struct {
	// earlier are the agent's children from before the engine, which a shell has left it by exec.
	earlier []processEntry
	// unrelated has the processes that descend from others, so that each is read only once.
	unrelated map[int]bool
	// ties has a pipe for each process group.
	ties map[int][2]int
}

// newFamily must be called before the engine starts with attr.
func newFamily(attr *syscall.SysProcAttr) *family {
	attr.Pdeathsig = syscall.SIGTERM
	// A process whose parent has ended becomes the agent's child, and not init's.
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	f := &family{ties: map[int][2]int{}}
	f.earlier = f.processesByParent()[os.Getpid()]
	return f
}

type processEntry struct{ pid, group int }

// processesByParent leaves out zombies. It is empty if /proc is another PID namespace's, whose numbers are not ours.
func (f *family) processesByParent() map[int][]processEntry {
	if self, _ := os.Readlink("/proc/self"); self != strconv.Itoa(os.Getpid()) {
		return nil
	}
	entries, _ := os.ReadDir("/proc")
	children, unrelated := map[int][]processEntry{}, map[int]bool{0: true}
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || f.unrelated[pid] {
			unrelated[pid] = true
			continue
		}
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat") // The process may have ended.
		var state string
		var parent, group int
		if _, err := fmt.Sscan(string(stat[bytes.LastIndexByte(stat, ')')+1:]), &state, &parent, &group); err == nil && state != "Z" {
			children[parent] = append(children[parent], processEntry{pid, group})
			unrelated[pid] = pid != os.Getpid() && (unrelated[parent] || f.unrelated[parent])
		}
	}
	f.unrelated = unrelated
	return children
}

// groups lists the process groups of the engine's live processes. The agent's own is never among them.
func (f *family) groups() (groups []int) {
	children := f.processesByParent()
	for queue := children[os.Getpid()]; len(queue) > 0; queue = queue[1:] {
		p := queue[0]
		if slices.ContainsFunc(f.earlier, func(e processEntry) bool { return e.group == p.group }) {
			continue
		}
		queue = append(queue, children[p.pid]...)
		delete(children, p.pid)
		if p.group > 1 && p.group != syscall.Getpgrp() && !slices.Contains(groups, p.group) {
			groups = append(groups, p.group)
		}
	}
	return groups
}

// tie keeps the given process groups, and no others, from outliving a killed agent, unregistered and in the way of its
// successor. The parent-death signal reaches only one process. So the agent holds both ends of a pipe for each
// group: whichever the kernel closes first, it sends the other's owner a signal.
func (f *family) tie(groups ...int) {
	for group, ends := range f.ties {
		if !slices.Contains(groups, group) {
			setOwner(ends, 0)
			_, _ = unix.Close(ends[0]), unix.Close(ends[1])
			delete(f.ties, group)
		}
	}
	for _, group := range groups {
		ends, tied := f.ties[group]
		if !tied && unix.Pipe2(ends[:], unix.O_CLOEXEC) == nil {
			setOwner(ends, -group)
			f.ties[group] = ends
		}
	}
}

func setOwner(ends [2]int, owner int) {
	for _, end := range ends {
		_, _ = unix.FcntlInt(uintptr(end), unix.F_SETOWN, owner)
		_, _ = unix.FcntlInt(uintptr(end), unix.F_SETSIG, int(syscall.SIGTERM))
		_, _ = unix.FcntlInt(uintptr(end), unix.F_SETFL, unix.O_ASYNC)
	}
}
