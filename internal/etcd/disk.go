package etcd

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/rs/zerolog"
	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.uber.org/zap"

	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	// ballastBytes is the size of a file that is given up when something else fills the
	// disk. etcd exits if it cannot write, and this lets it go on recording ends and drains.
	ballastBytes = 16 << 20
	ballastName  = "ballast"
	purgeEvery   = 500 * time.Millisecond
)

func diskFree(dir string) (bytes int64, known bool) {
	var disk syscall.Statfs_t
	if syscall.Statfs(dir, &disk) != nil || disk.Blocks == 0 {
		return 0, false
	}
	return int64(disk.Bavail) * int64(disk.Bsize), true //nolint:unconvert // The types differ by platform.
}

// keepDisk removes the parts of the log that a snapshot has replaced, and keeps the ballast, until ctx ends.
func keepDisk(ctx context.Context, dir string, log zerolog.Logger) {
	purged, failed := fileutil.PurgeFileWithDoneNotify(zap.NewNop(), datadir.ToWALDir(dir), "wal", 1, purgeEvery, ctx.Done())
	ballast := filepath.Join(dir, ballastName)
	for more := true; more; more = retry.Sleep(ctx, upkeepInterval) {
		_, err := os.Stat(ballast)
		switch free, known := diskFree(dir); {
		case !known:
		case err == nil && free < ballastBytes:
			log.Error().Err(os.Remove(ballast)).Msg("the disk of the data directory is full, " +
				"and the server has given up its last reserve: free some of the disk")
		case errors.Is(err, fs.ErrNotExist) && free > 4*ballastBytes:
			_ = allocate(ballast) // The server runs without one, too.
		}
		select {
		case err := <-failed:
			log.Error().Err(err).Msg("the embedded etcd's old log files cannot be removed, and will pile up until the server restarts")
		default:
		}
	}
	<-purged
}

func allocate(path string) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(fileutil.Preallocate(f, ballastBytes, true), f.Close())
}
