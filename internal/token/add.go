package token

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
	"go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"

	"github.com/kvregistry/kvregistry/api"
)

// Add makes a token, appends its grant to the file, which it creates if need
// be, and returns the token. The file's comments and permissions are kept.
func Add(path string, grant api.Grant) (secret string, err error) {
	g := entry{Name: grant.Name, Role: grant.Role, Namespaces: grant.Namespaces}
	if err := g.check(); err != nil {
		return "", err
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	// The directory is locked, as the file is replaced.
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return "", err
	}
	defer dir.Close()
	_ = unix.Flock(int(dir.Fd()), unix.LOCK_EX) // Some network file systems have no locks.
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(bytes.TrimSpace(data)) == 0 {
		data = []byte("tokens: []\n")
	} else if err != nil {
		return "", err
	}
	var doc, node yaml.Node
	if _, err := Parse(data); err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	secret = "kvr_" + strings.ToLower(rand.Text())
	sum := sha256.Sum256([]byte(secret))
	g.SHA256 = hex.EncodeToString(sum[:])
	if err := errors.Join(yaml.Unmarshal(data, &doc), node.Encode(g)); err != nil {
		return "", err
	}
	list := doc.Content[0].Content[1] // Parse found one key, whose value is a list.
	list.Content, list.Style = append(list.Content, &node), 0
	var out bytes.Buffer
	enc := yaml.NewEncoder(&out)
	enc.SetIndent(2)
	if err := enc.Encode(&doc); err != nil {
		return "", err
	}
	if err := replace(path, out.Bytes()); err != nil {
		return "", fmt.Errorf("writing %s: %w", path, err)
	}
	return secret, nil
}

// replace keeps the file's mode and owner, so that the server can still read
// it after root has added a token.
func replace(path string, data []byte) error {
	next, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o600), renameio.WithExistingPermissions())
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
