package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// smallDisk leaves about 300 MiB beyond etcd's two log files and --min-free-bytes.
const smallDisk = "700m"

// onSmallDisk runs the embedded etcd on a file system of its own. The noisy
// namespace tries to fill it, and then another program does.
func onSmallDisk(ctx context.Context, binary string, length time.Duration) (report TenantReport, err error) {
	report.Scene = "the embedded etcd, on a disk that fills"
	ctx, cancel := context.WithTimeout(ctx, stepTime+length)
	defer cancel()
	dir, err := os.MkdirTemp("", "disk-")
	if err != nil {
		return report, err
	}
	defer os.RemoveAll(dir)
	port, err := testkit.ReservePort()
	if err != nil {
		return report, err
	}
	defer port.Close()
	disk, url, namespaces := filepath.Join(dir, "disk"), "http://"+port.Addr, "-m"
	if exec.CommandContext(ctx, "unshare", namespaces, "true").Run() != nil {
		namespaces = "-rm" // It takes a user namespace, too.
	}
	server := &testkit.Process{Path: "unshare", LogFile: filepath.Join(dir, "server.log"), Args: []string{
		namespaces, "sh", "-c", `mkdir "$0" && mount -t tmpfs -o size=` + smallDisk + ` tmpfs "$0" && exec "$@"`, disk,
		binary, "serve", "--listen", port.Addr, "--data-dir", filepath.Join(disk, "data"), "--settle", "0s", "--max-in-flight-bytes", "256MiB",
	}}
	if err := server.Start(); err != nil {
		return report, err
	}
	defer server.Kill()
	if err := server.Until(ctx, func(ctx context.Context) error { _, err := testkit.Get(ctx, url+"/readyz"); return err }); err != nil {
		return report, fmt.Errorf("a disk of the server's own needs root, or user namespaces: %w", err)
	}
	// The mount is seen only through the process that has it.
	filler := fmt.Sprintf("/proc/%d/root%s/filler", server.Cmd.Process.Pid, disk)
	err = report.play(ctx, binary, []string{url}, allNoise, length, func(q *quietTenant) error { return q.outlastFullDisk(ctx, server, filler) })
	return report, errors.Join(err, server.Crashed())
}

func (q *quietTenant) outlastFullDisk(ctx context.Context, server *testkit.Process, filler string) error {
	var boots []*engine.Registration
	for i := range 20 {
		boots = append(boots, q.start(ctx, fmt.Sprint("before-", i)))
	}
	if err := fill(filler); err != nil {
		return err
	}
	newcomer := func(want engine.Code) func(context.Context) error {
		return func(ctx context.Context) error {
			r, err := q.clients[0].RegisterInBackground("newcomer", engine.Registration{Spec: engine.Spec{Role: engine.Both, Model: engine.Model{Name: "unfed"}, Workerless: true}})
			if err != nil {
				return err
			}
			defer r.Abandon()
			if err := r.Wait(ctx); engine.CodeOf(err) != want || want == "" && err != nil {
				return fmt.Errorf("a registration got %v, want %q", err, want) //nolint:errorlint // It may be nil.
			}
			return nil
		}
	}
	if err := server.Until(ctx, newcomer(engine.CodeStoreFull)); err != nil {
		return err
	}
	for i, boot := range boots {
		if boot != nil {
			q.end(ctx, fmt.Sprint("before-", i), boot)
		}
	}
	q.ask("an eviction", func(c *client.Client) error { return c.Evict(ctx, "restarting", "") })
	if err := os.Remove(filler); err != nil {
		return err
	}
	return server.Until(ctx, newcomer(""))
}

// fill writes until the disk has no room left. It takes the last of it in one step, and
// then stops, as a program that went on writing would also take what the server frees.
func fill(path string) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	defer f.Close()
	for block := make([]byte, 1<<20); ; {
		var disk syscall.Statfs_t
		if err := syscall.Statfs(path, &disk); err != nil {
			return err
		}
		last := int(disk.Bavail)*int(disk.Bsize) <= 32<<20
		if last {
			block = make([]byte, int(disk.Bavail)*int(disk.Bsize))
		}
		if _, err := f.Write(block); last || errors.Is(err, syscall.ENOSPC) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
