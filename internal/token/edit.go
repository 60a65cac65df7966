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
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/atomicfile"
)

// Add makes a token, appends its grant to the file, which it creates if need be, and returns the token.
func Add(path string, grant api.Grant) (secret string, err error) {
	secret = "kvr_" + strings.ToLower(rand.Text())
	sum := sha256.Sum256([]byte(secret))
	added := Entry{
		Name: grant.Name, Role: grant.Role, Namespaces: grant.Namespaces, Expires: grant.Expires.UTC(), SHA256: hex.EncodeToString(sum[:]),
	}
	if err := added.check(); err != nil {
		return "", err
	}
	err = edit(path, func(_ []Entry, list *yaml.Node) error {
		node := new(yaml.Node)
		list.Content, list.Style = append(list.Content, node), 0
		return node.Encode(added)
	})
	if err != nil {
		return "", err
	}
	return secret, nil
}

// List returns the entries of a file, in its order.
func List(path string) ([]Entry, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	entries, err := parseEntries(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return entries, nil
}

// Revoke deletes one entry for each name or id, or none if any of them does not select exactly one.
func Revoke(path string, selectors ...string) (revoked []Entry, err error) {
	if _, err := os.Stat(path); err != nil {
		return nil, err
	}
	err = edit(path, func(entries []Entry, list *yaml.Node) error {
		selected := map[*yaml.Node]bool{}
		for _, selector := range selectors {
			i, err := find(entries, selector)
			if err != nil {
				return fmt.Errorf("%s: %w", path, err)
			}
			if !selected[list.Content[i]] {
				selected[list.Content[i]], revoked = true, append(revoked, entries[i])
			}
		}
		list.Content = slices.DeleteFunc(list.Content, func(node *yaml.Node) bool { return selected[node] })
		return nil
	})
	return revoked, err
}

func find(entries []Entry, selector string) (index int, err error) {
	var ids []string
	for i, e := range entries {
		if e.Name == selector || e.ID() == selector {
			index, ids = i, append(ids, e.ID())
		}
	}
	switch {
	case len(ids) == 1:
		return index, nil
	case len(ids) > 1:
		return 0, fmt.Errorf("%d tokens are called %s: give the ids of those to revoke, out of %s", len(ids), selector, strings.Join(ids, " "))
	case strings.HasPrefix(selector, "kvr_"):
		return 0, errors.New("give a token's name or id, and not the token: its id is the start of its SHA-256")
	}
	return 0, fmt.Errorf("no token has the name or id %q: see `kvregistry token list`", selector)
}

// edit lets change alter the YAML list, which has a node for each entry. The file's comments and permissions are kept.
func edit(path string, change func(entries []Entry, list *yaml.Node) error) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	unlock, err := atomicfile.LockDir(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer unlock()
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(bytes.TrimSpace(data)) == 0 {
		data = []byte("tokens: []\n")
	} else if err != nil {
		return err
	}
	entries, err := parseEntries(data)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	var doc yaml.Node
	if err := yaml.Unmarshal(data, &doc); err != nil {
		return err
	}
	list := doc.Content[0].Content[1] // The parser found one key, whose value is a list.
	// It also skipped the list's empty items.
	list.Content = slices.DeleteFunc(list.Content, func(node *yaml.Node) bool { return node.ShortTag() == "!!null" })
	if err := change(entries, list); err != nil {
		return err
	}
	var out bytes.Buffer
	enc := yaml.NewEncoder(&out)
	enc.SetIndent(2)
	if err := enc.Encode(&doc); err != nil {
		return err
	}
	if _, err := parseEntries(out.Bytes()); err != nil { // A deleted entry may have had a YAML anchor.
		return fmt.Errorf("%s is unchanged, as this would break it: %w", path, err)
	}
	return atomicfile.Write(path, out.Bytes(), 0o600)
}
