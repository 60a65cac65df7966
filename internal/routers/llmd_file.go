package routers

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
	"strings"
	"syscall"
	"time"

	"github.com/google/renameio/v2"
	"go.yaml.in/yaml/v3"
)

const (
	llmdMaxBytes = 1 << 20
	llmdLockWait = 2 * time.Second
)

// llmdFile is the path of llm-d's discovery file.
type llmdFile string

type llmdDocument struct {
	Endpoints []llmdEntry    `yaml:"endpoints"`
	Rest      map[string]any `yaml:",inline"`
}

type llmdEntry struct {
	Name      string     `yaml:"name"`
	Namespace string     `yaml:"namespace,omitempty"`
	Address   string     `yaml:"address"`
	Port      string     `yaml:"port"`
	Labels    llmdLabels `yaml:"labels,omitempty"`
	// Rest holds the fields of someone else's entry that we do not know.
	Rest map[string]any `yaml:",inline"`
}

type llmdLabels map[string]string

// MarshalYAML quotes all but plain words. Left to itself, the library writes the key <<
// as a merge, and some texts of several lines as blocks that cannot be read back.
func (l llmdLabels) MarshalYAML() (any, error) {
	texts := map[yamlText]yamlText{}
	for key, value := range l {
		texts[yamlText(key)] = yamlText(value)
	}
	return texts, nil
}

type yamlText string

var plainWord = regexp.MustCompile(`^[A-Za-z][\w./:,-]*$`)

func (t yamlText) MarshalYAML() (any, error) {
	if plainWord.MatchString(string(t)) {
		return string(t), nil
	}
	return &yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: string(t)}, nil
}

// lock excludes the other feeds of this machine. It locks the directory, as each write replaces the file.
func (f llmdFile) lock(ctx context.Context) (unlock func(), err error) {
	dir, err := os.Open(filepath.Dir(string(f)))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, llmdLockWait)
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

// read also reports whether the file can stay as it is: it is there, and is not empty.
func (f llmdFile) read() (entries []llmdEntry, sound bool, err error) {
	raw, err := os.ReadFile(string(f))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, false, nil
	} else if err != nil {
		return nil, false, err
	}
	var doc llmdDocument
	err = yaml.Unmarshal(raw, &doc)
	if err == nil && len(doc.Rest) > 0 {
		err = errors.New("it has fields besides endpoints")
	}
	if err != nil {
		return nil, false, fmt.Errorf("%s is not an llm-d discovery file, and will not be overwritten: %w", f, err)
	}
	return doc.Endpoints, len(raw) > 0, nil
}

// write replaces the file by rename, since llm-d would read a truncated one as an empty fleet.
func (f llmdFile) write(entries []llmdEntry) error {
	data, err := f.encode(entries)
	if err != nil {
		return err
	}
	err = renameio.WriteFile(string(f), data, 0o644, renameio.WithTempDir(filepath.Dir(string(f))))
	// Without the temporary name, which differs at each try.
	return cmp.Or(errors.Unwrap(err), err)
}

// fit returns how many of the entries, from the first, the file has room for beside the others.
func (f llmdFile) fit(others, entries []llmdEntry) int {
	// write reports what cannot be encoded.
	size := func(entries ...llmdEntry) int {
		data, _ := f.encode(entries)
		return len(data)
	}
	blank := llmdEntry{}
	frame := 2*size(blank) - size(blank, blank)
	total := frame
	if len(others) > 0 {
		total = size(others...)
	}
	for i, e := range entries {
		total += size(e) - frame
		if total > llmdMaxBytes {
			return i
		}
	}
	return len(entries)
}

func (f llmdFile) encode(entries []llmdEntry) ([]byte, error) {
	if !strings.EqualFold(filepath.Ext(string(f)), ".json") {
		return yaml.Marshal(llmdDocument{Endpoints: entries})
	}
	objects := make([]map[string]any, len(entries))
	for i, e := range entries {
		objects[i] = map[string]any{"name": e.Name, "namespace": cmp.Or(e.Namespace, "default"), "address": e.Address, "port": e.Port}
		if e.Labels != nil {
			objects[i]["labels"] = e.Labels
		}
		maps.Copy(objects[i], e.Rest)
	}
	var data bytes.Buffer
	encoder := json.NewEncoder(&data)
	encoder.SetIndent("", "  ")
	// Escaping < and > could take a key past the 1,024 characters that YAML allows.
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(map[string]any{"endpoints": objects})
	return escapeForYAML(data.Bytes()), err
}

var notInYAML = regexp.MustCompile(`[\x{7f}-\x{9f}\x{feff}\x{fffe}\x{ffff}]`)

// escapeForYAML escapes what JSON allows in a string and YAML does not. llm-d reads both with a YAML parser.
func escapeForYAML(data []byte) []byte {
	return notInYAML.ReplaceAllFunc(data, func(char []byte) []byte { return fmt.Appendf(nil, `\u%04x`, bytes.Runes(char)[0]) })
}
