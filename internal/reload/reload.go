// Package reload keeps a value in step with some files. It polls their contents,
// which unlike file events also works for mounted secrets and over NFS.
package reload

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvregistry/kvregistry/internal/textfile"
)

// maxFileBytes stops a path that names a device or a model from filling the memory.
const maxFileBytes = 64 << 20

// Source says where a value comes from.
type Source[T any] struct {
	// What names the value in errors, after "the".
	What  string
	Paths []string
	// Parse gets the text of each path, in UTF-8. Its errors are logged, so they must quote no secret.
	Parse func(files [][]byte) (T, error)
	// Quiet is how long changed files must have been left alone before they count. It is for
	// formats in which the first half of a file is valid too.
	Quiet time.Duration
}

// Value is the last good value of a Source. It is safe for concurrent use.
type Value[T any] struct {
	source Source[T]
	value  atomic.Pointer[T]

	mu sync.Mutex
	// used are the contents behind value, and seen those of the last poll, unchanged since seenAt.
	used, seen [][]byte
	seenAt     time.Time
	complaint  string
}

// Open reads the files for the first time, and fails if they are bad.
func Open[T any](source Source[T]) (*Value[T], error) {
	v := &Value[T]{source: source}
	files, err := v.read()
	if err != nil {
		return nil, err
	}
	return v, v.use(files)
}

// Get returns the last good value.
func (v *Value[T]) Get() T { return *v.value.Load() }

// Poll reads the files again. If they are bad it keeps the value, and returns the error only
// the first time, so that the caller can log it.
func (v *Value[T]) Poll() (changed bool, err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if slices.ContainsFunc(v.source.Paths, isPipe) {
		return false, nil
	}
	files, err := v.read()
	if err == nil && !same(files, v.used) {
		if !v.isQuiet(files) {
			return false, nil
		}
		err = v.use(files)
		changed = err == nil
	}
	switch {
	case err == nil:
		v.complaint, v.seen = "", nil
	case err.Error() == v.complaint:
		return false, nil
	default:
		v.complaint = err.Error()
	}
	return changed, err
}

// isPipe reports whether the path can be read only once, as that of a shell's <(...) can.
func isPipe(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode()&os.ModeNamedPipe != 0
}

func same(a, b [][]byte) bool { return slices.EqualFunc(a, b, bytes.Equal) }

// isQuiet goes by the files' times, or else by its own polls, as a file server's clock may be ahead.
func (v *Value[T]) isQuiet(files [][]byte) bool {
	if !same(files, v.seen) {
		v.seen, v.seenAt = files, time.Now()
	}
	return time.Since(v.seenAt) >= v.source.Quiet || !slices.ContainsFunc(v.source.Paths, func(path string) bool {
		info, err := os.Stat(path)
		return err != nil || time.Since(info.ModTime()) < v.source.Quiet
	})
}

func (v *Value[T]) read() (files [][]byte, err error) {
	for _, path := range v.source.Paths {
		data, err := readBounded(path)
		if err != nil {
			return nil, fmt.Errorf("reading the %s: %w", v.source.What, err)
		}
		files = append(files, textfile.ToUTF8(data))
	}
	return files, nil
}

func readBounded(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s is over %d bytes", path, maxFileBytes)
	}
	return data, err
}

func (v *Value[T]) use(files [][]byte) error {
	value, err := v.source.Parse(files)
	if err != nil {
		return fmt.Errorf("reading the %s in %s: %w", v.source.What, strings.Join(v.source.Paths, ", "), err)
	}
	v.used = files
	v.value.Store(&value)
	return nil
}
