package testkit

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Overlay writes to dir a file for go's -overlay flag, in which one text of a source file is replaced, and returns its path.
// The source file is named from the module's directory.
func Overlay(dir, file, from, to string) (string, error) {
	root, err := Root()
	if err != nil {
		return "", err
	}
	path := filepath.Join(root, file)
	source, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	if n := strings.Count(string(source), from); n != 1 {
		return "", fmt.Errorf("%s has %q %d times, not once: update the planted fault", file, from, n)
	}
	edited, overlay := filepath.Join(dir, "edited.go"), filepath.Join(dir, "overlay.json")
	mapping, err := json.Marshal(map[string]map[string]string{"Replace": {path: edited}})
	text := strings.Replace(string(source), from, to, 1)
	return overlay, errors.Join(err, os.WriteFile(edited, []byte(text), 0o644), os.WriteFile(overlay, mapping, 0o644))
}
