// Package specfile reads registrations that people write, in JSON or YAML.
package specfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/textfile"
)

// maxBytes bounds a file, and what its YAML aliases expand to.
const maxBytes = 64 << 20

// File is a registration's body, which may also give the engine's name. It has no
// defaults filled in and is not validated, so that flags can be laid over it.
type File struct {
	Name string `json:"name,omitzero"`
	engine.Registration
}

// Read reads the file at path, or stdin if path is "-". Its errors name the file and the field.
func Read(path string, stdin io.Reader) (*File, error) {
	source, name := stdin, "standard input"
	if path != "-" {
		f, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer f.Close()
		source, name = f, path
	}
	text, err := io.ReadAll(io.LimitReader(source, maxBytes+1))
	if err != nil {
		return nil, err
	}
	f, err := parse(text, strings.EqualFold(filepath.Ext(path), ".json"))
	if e, ok := errors.AsType[*engine.Error](err); ok {
		err = errors.New(e.Detail)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return f, nil
}

func parse(text []byte, mustBeJSON bool) (_ *File, err error) {
	if len(text) > maxBytes {
		return nil, fmt.Errorf("the file is over %d MiB", maxBytes>>20)
	}
	text = textfile.ToUTF8(text)
	// JSON is a body already, and the YAML parser lacks two of its escapes: \/ and an emoji's surrogate pair.
	if !mustBeJSON && !jsontext.Value(text).IsValid() {
		text, err = decodeYAML(text)
		if err != nil {
			return nil, err
		}
	}
	var f File
	if err := engine.Unmarshal(text, &f, engine.Limits{}); err != nil {
		return nil, err
	}
	return &f, refuseZeros(text)
}

// refuseZeros catches a written 0, which in a File would pass for "not given".
func refuseZeros(text []byte) error {
	f := File{Registration: engine.Registration{TTLSeconds: engine.DefaultTTL}}
	f.Parallel = f.Parallel.WithDefaults()
	if err := engine.Unmarshal(text, &f, engine.Limits{}); err != nil {
		return err
	}
	if f.TTLSeconds == 0 {
		return fmt.Errorf("ttl_seconds is 0: want %d to %d", engine.MinTTL, engine.MaxTTL)
	}
	p := f.Parallel
	sizes := [...]int{p.DP, p.PP, p.TP, p.PCP, p.DCP}
	for i, axis := range [...]string{"dp", "pp", "tp", "pcp", "dcp"} {
		if sizes[i] == 0 && sizes != [5]int{} { // All are zero after "parallel": null.
			return fmt.Errorf("parallel.%s is 0: want 1 or more", axis)
		}
	}
	return nil
}
