package etcd

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"
	"time"

	"go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/etcd/server/v3/storage/wal/walpb"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
)

// checkDir reads a data directory, and refuses one on which etcd would hang,
// crash, or start afresh over what is left. It writes nothing.
func checkDir(dir string) error {
	err := findDamage(dir)
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("reading the data directory: %w", err)
	}
	if err != nil {
		return fmt.Errorf("the data directory %s is damaged: %w. Nothing in it was changed. Move it aside and start again: "+
			"running engines register again by themselves, and `kvregistry import` restores drains, cordons, "+
			"evictions and history from an export", dir, err)
	}
	return nil
}

func findDamage(dir string) error {
	database, logDir := datadir.ToBackendFileName(dir), datadir.ToWALDir(dir)
	keys, applied, err := readDatabase(database)
	if err != nil {
		return fmt.Errorf("its database %s cannot be read (%w)", database, err)
	}
	if _, err := os.ReadDir(logDir); errors.Is(err, fs.ErrPermission) {
		return err
	}
	if !wal.Exist(logDir) {
		if keys > 0 { // An empty database is left by a first start that was killed.
			return fmt.Errorf("its database holds data, but its log %s is missing", logDir)
		}
		return nil
	}
	snapshot, committed, err := readLog(logDir)
	switch {
	case err != nil:
		return fmt.Errorf("its log %s cannot be read (%w)", logDir, err)
	case applied < snapshot: // With the whole log there, etcd would rebuild the database.
		return fmt.Errorf("its database %s is missing, or older than its log", database)
	case applied > committed+uncommittedEntries:
		return fmt.Errorf("its log %s ends long before its database does", logDir)
	}
	return nil
}

// uncommittedEntries allows for the log's mark of what is committed, which is not synced by itself.
const uncommittedEntries = 4096

// readDatabase reads every key, and returns their number and the last entry of the log that it holds.
func readDatabase(path string) (keys int, applied uint64, err error) {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0 {
		return 0, 0, nil
	}
	if err != nil {
		return 0, 0, err
	}
	defer asError(&err)
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true)) // A damaged page can point outside the file.
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{ReadOnly: true, Timeout: time.Second})
	if err != nil {
		return 0, 0, err
	}
	defer db.Close()
	err = db.View(func(tx *bbolt.Tx) error {
		if tx.Size() > info.Size() {
			return fmt.Errorf("it has %d of its %d bytes", info.Size(), tx.Size())
		}
		if meta := tx.Bucket(schema.Meta.Name()); meta != nil && len(meta.Get(schema.MetaConsistentIndexKeyName)) == 8 {
			applied = binary.BigEndian.Uint64(meta.Get(schema.MetaConsistentIndexKeyName))
		}
		return tx.ForEach(func(name []byte, bucket *bbolt.Bucket) error {
			return bucket.ForEach(func(_, value []byte) error {
				if string(name) != string(schema.Key.Name()) {
					return nil
				}
				keys++
				return proto.Unmarshal(value, new(mvccpb.KeyValue))
			})
		})
	})
	return keys, applied, err
}

// readLog returns the entry of the last snapshot, and the last one that is marked as committed.
func readLog(dir string) (snapshot, committed uint64, err error) {
	defer asError(&err)
	snapshots, err := wal.ValidSnapshotEntries(zap.NewNop(), dir)
	if err != nil {
		return 0, 0, err
	}
	last := new(walpb.Snapshot)
	if len(snapshots) > 0 {
		last = snapshots[len(snapshots)-1]
	}
	state, err := wal.Verify(zap.NewNop(), dir, last)
	return last.GetIndex(), state.GetCommit(), err
}

// asError turns a panic, which is how etcd's libraries report damage, into an error.
func asError(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("%.200v", cause)
	}
}
