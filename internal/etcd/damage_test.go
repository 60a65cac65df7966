package etcd

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// filled returns a data directory whose log has been cut back to a snapshot.
func filled(t *testing.T) string {
	dir := t.TempDir()
	conn, err := Embed(t.Context(), EmbedOptions{Dir: dir})
	testkit.Check(t, err)
	defer conn.Close()
	var writing errgroup.Group
	writing.SetLimit(32)
	for i := range 600 {
		writing.Go(func() error { _, err := conn.KV.Put(t.Context(), fmt.Sprint(i), strings.Repeat("x", 500)); return err })
	}
	testkit.Check(t, writing.Wait())
	return dir
}

// copyOf leaves out the zeros that etcd has allocated ahead in its log.
func copyOf(t *testing.T, dir string) (copied string, database, log string) {
	copied = t.TempDir()
	for name := range digests(t, dir) {
		data := []byte(testkit.ReadFile(t, filepath.Join(dir, name)))
		if filepath.Ext(name) == ".wal" {
			log, data = filepath.Join(copied, name), append(bytes.TrimRight(data[:min(len(data), 2<<20)], "\x00"), make([]byte, 4096)...)
		}
		testkit.Check(t, os.MkdirAll(filepath.Dir(filepath.Join(copied, name)), 0o700))
		testkit.WriteFile(t, copied, name, string(data))
	}
	return copied, filepath.Join(copied, "member/snap/db"), log
}

func digests(t *testing.T, dir string) map[string][32]byte {
	all := map[string][32]byte{}
	testkit.Check(t, fs.WalkDir(os.DirFS(dir), "member", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			all[name] = sha256.Sum256([]byte(testkit.ReadFile(t, filepath.Join(dir, name))))
		}
		return err
	}))
	return all
}

func overwrite(path string, from, length int64) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.WriteAt(bytes.Repeat([]byte{0xa5}, int(length)), from)
	return err
}

func TestADamagedDirectoryIsExplainedAndLeftAlone(t *testing.T) {
	whole, _, _ := copyOf(t, filled(t))
	for name, c := range map[string]struct {
		damage func(database, log string) error
		want   string
	}{
		"no log":              {func(_, log string) error { return os.RemoveAll(filepath.Dir(log)) }, "log .* is missing"},
		"an empty log folder": {func(_, log string) error { return os.Remove(log) }, "log .* is missing"},
		"a garbled log":       {func(_, log string) error { return overwrite(log, 10000, 100) }, "log .* cannot be read"},
		"no database":         {func(database, _ string) error { return os.Remove(database) }, "database .* is missing"},
		"a garbled header":    {func(database, _ string) error { return overwrite(database, 0, 8192) }, "database .* cannot be read"},
		"garbled pages": {
			func(database, _ string) error { return overwrite(database, 8192, 256<<10) }, "database .* cannot be read",
		},
		"a cut database": {func(database, _ string) error { return os.Truncate(database, 64<<10) }, "database .* cannot be read"},
	} {
		t.Run(name, func(t *testing.T) {
			dir, database, log := copyOf(t, whole)
			testkit.Check(t, c.damage(database, log))
			before := digests(t, dir)
			_, err := Embed(t.Context(), EmbedOptions{Dir: dir})
			if !regexp.MustCompile(c.want + ".*Move it aside").MatchString(fmt.Sprint(err)) {
				t.Errorf("got %v", err)
			}
			if !maps.Equal(before, digests(t, dir)) {
				t.Error("the directory was changed")
			}
		})
	}
	t.Run("a write that a power cut has torn is no damage", func(t *testing.T) {
		dir, _, log := copyOf(t, whole)
		end := len(bytes.TrimRight([]byte(testkit.ReadFile(t, log)), "\x00"))
		testkit.Check(t, os.Truncate(log, int64(end-5)))
		conn, err := Embed(t.Context(), EmbedOptions{Dir: dir})
		testkit.Check(t, err)
		conn.Close()
	})
}
