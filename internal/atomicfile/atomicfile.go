// Package atomicfile replaces files that a running server reads.
package atomicfile

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

// Write replaces a file by rename. A new one gets the mode. An old one keeps its mode and
// owner, so that the server can still read it after root has changed it.
func Write(path string, data []byte, mode fs.FileMode) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("writing %s: %w", path, err)
		}
	}()
	next, err := renameio.NewPendingFile(path,
		renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode), renameio.WithExistingPermissions())
	if err != nil {
		return err
	}
	defer func() { _ = next.Cleanup() }()
	var old unix.Stat_t
	if unix.Stat(path, &old) == nil {
		_ = next.Chown(int(old.Uid), int(old.Gid)) // Only root can give a file away.
	}
	if _, err := next.Write(data); err != nil {
		return err
	}
	return next.CloseAtomicallyReplace()
}

// LockDir keeps other writers waiting. A lock on a file would be lost when the file is replaced.
func LockDir(path string) (unlock func(), err error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	_ = unix.Flock(int(dir.Fd()), unix.LOCK_EX) // Some network file systems have no locks.
	return func() { _ = dir.Close() }, nil
}
