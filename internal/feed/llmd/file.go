package llmd

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"time"

	"github.com/google/renameio/v2"
	"go.yaml.in/yaml/v3"
)

const (
	maxFileBytes = 1 << 20
	lockWait     = 2 * time.Second
	separator    = ",\n"
)

// file is llm-d's discovery file.
//
// llm-d watches the inode that the path had when it started, and moves on only when that inode is freed. After a plain
// rename it would therefore miss every change for as long as any process kept the old file open. A write in place could
// be read half done. So the path is a symbolic link to one of two copies, which are never replaced. A write fills
// the other copy, turns the link, and touches both, on which llm-d reads the path again.
type file struct {
	path string
	// raw is the text that was last read, and entries what it holds.
	raw     []byte
	entries []entry
}

func (f *file) copies() [2]string {
	prefix := filepath.Join(filepath.Dir(f.path), "."+filepath.Base(f.path))
	return [2]string{prefix + ".a", prefix + ".b"}
}

// current returns the index of the copy that the path leads to, or -1.
func (f *file) current() int {
	target, _ := os.Readlink(f.path)
	copies := f.copies()
	return slices.IndexFunc(copies[:], func(path string) bool { return filepath.Base(path) == target })
}

// lock excludes the other feeds of this machine. It locks the directory, as each write replaces the file.
func (f *file) lock(ctx context.Context) (unlock func(), err error) {
	dir, err := os.Open(filepath.Dir(f.path))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, lockWait)
	defer cancel()
	for {
		err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
		if err == nil {
			return func() { _ = dir.Close() }, nil
		}
		if errors.Is(err, syscall.EWOULDBLOCK) {
			select {
			case <-time.After(5 * time.Millisecond):
				continue
			case <-ctx.Done():
				err = errors.New("another process keeps it")
			}
		}
		_ = dir.Close()
		return nil, err
	}
}

// read also reports whether the file can stay as it is. The entries must not be modified.
func (f *file) read() (entries []entry, sound bool, err error) {
	raw, err := os.ReadFile(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, false, nil
	} else if err != nil {
		return nil, false, err
	}
	if !bytes.Equal(raw, f.raw) {
		var doc struct {
			Endpoints []entry        `yaml:"endpoints"`
			Rest      map[string]any `yaml:",inline"`
		}
		err = yaml.Unmarshal(raw, &doc)
		if err == nil && len(doc.Rest) > 0 {
			err = errors.New("it has fields besides endpoints")
		}
		if err == nil {
			_, err = json.Marshal(objects(doc.Endpoints))
		}
		if err != nil {
			return nil, false, fmt.Errorf("%s is not an llm-d discovery file, and will not be overwritten: %w", f.path, err)
		}
		f.raw, f.entries = raw, doc.Endpoints
		// Someone may have edited the copy that llm-d does not watch.
		f.touch()
	}
	return f.entries, len(raw) > 0 && f.current() >= 0, nil
}

// touch sets only the time of modification, which a watcher sees as a write.
func (f *file) touch() {
	for _, path := range f.copies() {
		_ = os.Chtimes(path, time.Time{}, time.Now()) // A copy that is not there has no watcher.
	}
}

func (f *file) write(entries []entry) error {
	copies, current := f.copies(), f.current()
	if info, err := os.Lstat(f.path); err == nil && info.Mode().IsRegular() {
		// llm-d may be watching this file, so it becomes a copy. Where that fails, it is freed as by any rename.
		_ = os.Remove(copies[0])
		_, current = os.Link(f.path, copies[0]), 0
	}
	next, data := copies[(current+1)%2], encode(entries)
	if err := overwrite(next, data); err != nil {
		return err
	}
	if err := renameio.Symlink(filepath.Base(next), f.path); err != nil {
		return cmp.Or(errors.Unwrap(err), err) // Without the temporary name, which differs at each try.
	}
	f.touch()
	return nil
}

// overwrite never leaves the file empty, which llm-d would take for an empty fleet.
func overwrite(path string, data []byte) error {
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	if _, err := out.Write(data); err != nil {
		_ = out.Close()
		return err
	}
	return errors.Join(out.Truncate(int64(len(data))), out.Sync(), out.Close())
}

// encode writes JSON, which is also YAML, with one entry on each line.
func encode(entries []entry) []byte {
	lines := make([][]byte, len(entries))
	for i, e := range entries {
		lines[i] = e.line()
	}
	return fmt.Appendf(nil, "{\"endpoints\": [\n%s\n]}\n", bytes.Join(lines, []byte(separator)))
}

func objects(entries []entry) (all []map[string]any) {
	for _, e := range entries {
		object := map[string]any{"name": e.Name, "namespace": cmp.Or(e.Namespace, "default"), "address": e.Address, "port": e.Port}
		if e.Labels != nil {
			object["labels"] = e.Labels
		}
		if e.RankIndex != 0 {
			object["rankIndex"] = e.RankIndex
		}
		maps.Copy(object, e.Rest)
		all = append(all, object)
	}
	return all
}

// notInYAML has what JSON allows in a string and YAML does not. llm-d reads both with a YAML parser.
var notInYAML = regexp.MustCompile(`[\x{7f}-\x{9f}\x{feff}\x{fffe}\x{ffff}]`)

func (e entry) line() []byte {
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	// Escaping < and > could take a key past the 1,024 characters that YAML allows.
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(objects([]entry{e})[0]) // read has refused what cannot be encoded.
	return notInYAML.ReplaceAllFunc(bytes.TrimSpace(line.Bytes()), func(char []byte) []byte {
		return fmt.Appendf(nil, `\u%04x`, bytes.Runes(char)[0])
	})
}
