// Package token says what the bearer of a token may do. It keeps the file of the registry's own tokens, which has only their hashes.
package token

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/engine"
)

// Entry is one token in the file.
type Entry struct {
	Name       string    `yaml:"name"`
	Role       api.Role  `yaml:"role"`
	Namespaces []string  `yaml:"namespaces,flow"`
	Expires    time.Time `yaml:"expires,omitempty"`
	// SHA256 is enough, as a token is random and too long to guess.
	SHA256 string `yaml:"sha256"`
}

// ID tells tokens of one name apart.
func (e *Entry) ID() string { return e.SHA256[:8] }

func (e *Entry) check() error {
	if err := engine.CheckName("name", e.Name); err != nil {
		return err
	}
	if len(e.Namespaces) == 0 {
		return fmt.Errorf("namespaces is empty: name some, or %q for all", api.AllNamespaces)
	}
	e.SHA256 = strings.ToLower(e.SHA256)
	if sum, err := hex.DecodeString(e.SHA256); err != nil || len(sum) != sha256.Size {
		// The value is not shown, as it may be the token itself.
		return fmt.Errorf("the sha256 of %s is not 64 hex digits: give the token's hash, not the token", e.Name)
	}
	return checkRights(&e.Role, e.Namespaces)
}

// checkRights also puts the role into lower case.
func checkRights(role *api.Role, namespaces []string) error {
	*role = api.Role(strings.ToLower(string(*role)))
	if !role.Includes(api.Router) {
		return fmt.Errorf("role is %q: want router, worker or admin", *role)
	}
	for _, namespace := range namespaces {
		if err := engine.CheckName("a namespace", namespace); err != nil && namespace != api.AllNamespaces {
			return err
		}
	}
	return nil
}

// Set is the tokens of one file, by hash.
type Set map[[sha256.Size]byte]*api.Grant

// Find returns a token's grant, or nil.
func (s Set) Find(secret string) *api.Grant { return s[sha256.Sum256([]byte(secret))] }

// Parse reads a token file, in YAML or JSON.
func Parse(data []byte) (Set, error) {
	entries, err := parseEntries(data)
	if err != nil {
		return nil, err
	}
	set := Set{}
	for _, e := range entries {
		sum, _ := hex.DecodeString(e.SHA256) // It was checked.
		set[[sha256.Size]byte(sum)] = &api.Grant{Name: e.Name, Role: e.Role, Namespaces: e.Namespaces, Expires: e.Expires}
	}
	return set, nil
}

func parseEntries(data []byte) ([]Entry, error) {
	entries, err := decodeList[Entry](data, "tokens")
	if err != nil {
		return nil, err
	}
	names := map[string]string{}
	for i := range entries {
		e := &entries[i]
		if err := e.check(); err != nil {
			return nil, fmt.Errorf("tokens[%d]: %w", i, err)
		}
		if other, repeated := names[e.SHA256]; repeated {
			return nil, fmt.Errorf("tokens[%d] (%s) has the same sha256 as %s", i, e.Name, other)
		}
		names[e.SHA256] = e.Name
	}
	return entries, nil
}

// decodeList reads a file whose one key holds a list.
func decodeList[T any](data []byte, key string) ([]T, error) {
	var word string
	if yaml.Unmarshal(data, &word) == nil && word != "" { // The decoder's error would quote it.
		return nil, fmt.Errorf("it holds plain text, as a client's --token-file does: want the server's file, with a list under `%s:`", key)
	}
	var file map[string]*[]T
	dec := yaml.NewDecoder(bytes.NewReader(data))
	dec.KnownFields(true)
	if err := dec.Decode(&file); err != nil && !errors.Is(err, io.EOF) {
		return nil, explain(err, data)
	}
	for other := range file {
		if other != key {
			return nil, fmt.Errorf("it has the key %.40q: want only %s", other, key)
		}
	}
	// A file caught while it is being rewritten must not lock everyone out.
	if file[key] == nil {
		return nil, fmt.Errorf("it lists no %[1]s: add one, or write `%[1]s: []` to admit nobody", key)
	}
	if err := dec.Decode(new(yaml.Node)); !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("it has a second YAML document: put all %s in one list", key)
	}
	return *file[key], nil
}

var bareStar = regexp.MustCompile(`[:,\[-] *\*[^\w]`)

// explain adds the way out to the decoder's errors that do not show it.
func explain(err error, data []byte) error {
	if bad, ok := errors.AsType[*time.ParseError](err); ok {
		return fmt.Errorf("expires is %.64q: want RFC 3339, such as 2030-01-31T00:00:00Z", bad.Value)
	}
	if _, parsed := errors.AsType[*yaml.TypeError](err); !parsed && bareStar.Match(data) {
		return fmt.Errorf("%w (a value that starts with * needs quotes)", err)
	}
	return err
}
