package weights

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/kvregistry/kvregistry/internal/textfile"
)

const (
	// maxJSONBytes bounds the index and all headers together. DeepSeek-V3's index has 9 MB.
	maxJSONBytes = 100 << 20
	maxFiles     = 4096
)

var (
	errTooLarge = fmt.Errorf("the index and the headers have over %d MiB", maxJSONBytes>>20)
	dtypeName   = regexp.MustCompile(`^[A-Z0-9_]{1,16}$`)
)

// tensor is an entry of a file's header. Once the header is read, its offsets count from the start of the file.
type tensor struct {
	DType   string   `json:"dtype"`
	Shape   []int64  `json:"shape"`
	Offsets [2]int64 `json:"data_offsets"`
}

func (t tensor) size() int64 { return t.Offsets[1] - t.Offsets[0] }

type header map[string]tensor

// folder reads a checkpoint's files, and each header once.
type folder struct {
	path string
	// headers has a func() (header, error) for each file.
	headers              sync.Map
	bytesRead, jsonBytes atomic.Int64
}

// tensorFiles names the file of each tensor. As in the engines, an index decides which files count.
func (d *folder) tensorFiles(preferConsolidated bool) (map[string]string, error) {
	entries, err := os.ReadDir(d.path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil, ErrNoCheckpoint
	}
	if err != nil {
		return nil, err
	}
	var files, consolidated []string
	for _, entry := range entries {
		switch name := entry.Name(); {
		case !strings.HasSuffix(name, ".safetensors") || strings.HasPrefix(name, "."): // Python's glob skips hidden files.
		case strings.HasPrefix(name, "consolidated"):
			consolidated = append(consolidated, name)
		default:
			files = append(files, name)
		}
	}
	index := "model.safetensors.index.json"
	if len(consolidated) > 0 && (preferConsolidated || len(files) == 0) {
		files, index = consolidated, "consolidated.safetensors.index.json"
	}
	if slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return entry.Name() == index }) {
		return d.readIndex(index)
	}
	return d.readHeaders(files)
}

func (d *folder) readIndex(name string) (map[string]string, error) {
	f, size, err := d.open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	var index struct {
		Files map[string]string `json:"weight_map"`
	}
	if err := d.readJSON(f, 0, size, &index); err != nil {
		return nil, err
	}
	if len(index.Files) == 0 {
		return nil, fmt.Errorf("%s has no weight_map", f.Name())
	}
	return index.Files, nil
}

func (d *folder) readHeaders(files []string) (map[string]string, error) {
	if len(files) > maxFiles {
		return nil, fmt.Errorf("%s has %d safetensors files and no index: want at most %d", d.path, len(files), maxFiles)
	}
	fileOf := map[string]string{}
	for _, file := range files {
		h, err := d.header(file)
		if err != nil {
			return nil, err
		}
		for name := range h {
			if _, _, _, inLayer := cutNumber(name); inLayer && fileOf[name] != "" {
				return nil, fmt.Errorf("%s and %s have the same tensors, and no index in %s says which counts", fileOf[name], file, d.path)
			}
			fileOf[name] = file
		}
	}
	return fileOf, nil
}

func (d *folder) tensor(file, name string) (tensor, error) {
	h, err := d.header(file)
	t, ok := h[name]
	if err == nil && !ok {
		err = fmt.Errorf("%s lacks %.200q, which the index puts there", filepath.Join(d.path, file), name)
	}
	return t, err
}

func (d *folder) header(file string) (header, error) {
	once, _ := d.headers.LoadOrStore(file, sync.OnceValues(func() (header, error) { return d.readHeader(file) }))
	return once.(func() (header, error))()
}

func (d *folder) readHeader(file string) (h header, err error) {
	f, size, err := d.open(file)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	const lengthBytes = 8
	prefix, err := d.readAt(f, 0, lengthBytes)
	if err != nil {
		return nil, err
	}
	length := int64(binary.LittleEndian.Uint64(prefix))
	if length < 0 || length > size-lengthBytes {
		return nil, fmt.Errorf("%s is cut short, or is no safetensors file", f.Name())
	}
	var entries map[string]json.RawMessage
	if err := d.readJSON(f, lengthBytes, length, &entries); err != nil {
		return nil, err
	}
	delete(entries, "__metadata__")
	h, data := header{}, lengthBytes+length
	for name, entry := range entries {
		var t tensor
		err := json.Unmarshal(entry, &t)
		begin, end := t.Offsets[0], t.Offsets[1]
		if err != nil || !dtypeName.MatchString(t.DType) || begin < 0 || end < begin || end > size-data {
			return nil, fmt.Errorf("%s is cut short, or its header is corrupt at %.200q", f.Name(), name)
		}
		t.Offsets[0] += data
		t.Offsets[1] += data
		h[name] = t
	}
	return h, nil
}

// open does not wait for the writer of a named pipe.
func (d *folder) open(name string) (f *os.File, size int64, err error) {
	if !filepath.IsLocal(name) {
		return nil, 0, fmt.Errorf("the index in %s names %.200q, which is outside that folder", d.path, name)
	}
	f, err = os.OpenFile(filepath.Join(d.path, name), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, 0, err
	}
	info, err := f.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil, 0, errors.Join(fmt.Errorf("%s is not a regular file", f.Name()), err, f.Close())
	}
	return f, info.Size(), nil
}

func (d *folder) readAt(f *os.File, offset, length int64) ([]byte, error) {
	data := make([]byte, length)
	n, err := f.ReadAt(data, offset)
	d.bytesRead.Add(int64(n))
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", f.Name(), err)
	}
	return data, nil
}

func (d *folder) readJSON(f *os.File, offset, length int64, into any) error {
	if length > maxJSONBytes || d.jsonBytes.Add(length) > maxJSONBytes {
		return fmt.Errorf("%s: %w", f.Name(), errTooLarge)
	}
	text, err := d.readAt(f, offset, length)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(textfile.ToUTF8(text), into); err != nil {
		return fmt.Errorf("%s is corrupt: %w", f.Name(), err)
	}
	return nil
}
