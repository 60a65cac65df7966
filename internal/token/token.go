// Package token keeps the file of bearer tokens. It stores only their hashes.
package token

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/engine"
)

// entry is one token in the file.
type entry struct {
	Name       string   `yaml:"name"`
	Role       api.Role `yaml:"role"`
	Namespaces []string `yaml:"namespaces,flow"`
	// SHA256 is enough, as a token is random and too long to guess.
	SHA256 string `yaml:"sha256"`
}

func (g *entry) check() error {
	if err := engine.CheckName("name", g.Name); err != nil {
		return err
	}
	g.Role = api.Role(strings.ToLower(string(g.Role)))
	if !g.Role.Includes(api.Router) {
		return fmt.Errorf("role is %q: want router, worker or admin", g.Role)
	}
	if len(g.Namespaces) == 0 {
		return fmt.Errorf("namespaces is empty: name some, or %q for all", api.AllNamespaces)
	}
	for _, namespace := range g.Namespaces {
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
	var file struct {
		Tokens *[]entry `yaml:"tokens"`
	}
	dec := yaml.NewDecoder(bytes.NewReader(data))
	dec.KnownFields(true)
	// A file caught while it is being rewritten must not lock everyone out.
	if err := dec.Decode(&file); errors.Is(err, io.EOF) || err == nil && file.Tokens == nil {
		return nil, errors.New("it lists no tokens: add one with `kvregistry token`, or write `tokens: []` to admit nobody")
	} else if err != nil {
		return nil, err
	}
	if err := dec.Decode(new(yaml.Node)); !errors.Is(err, io.EOF) {
		return nil, errors.New("it has a second YAML document: put all tokens in one list")
	}
	set := Set{}
	for i := range *file.Tokens {
		g := &(*file.Tokens)[i]
		if err := g.check(); err != nil {
			return nil, fmt.Errorf("tokens[%d]: %w", i, err)
		}
		sum, err := hex.DecodeString(g.SHA256)
		if err != nil || len(sum) != sha256.Size {
			// The value is not shown, as it may be the token itself.
			return nil, fmt.Errorf("tokens[%d] (%s): sha256 is not 64 hex digits: give the token's hash, not the token", i, g.Name)
		}
		if other := set[[sha256.Size]byte(sum)]; other != nil {
			return nil, fmt.Errorf("tokens[%d] (%s) has the same sha256 as %s", i, g.Name, other.Name)
		}
		set[[sha256.Size]byte(sum)] = &api.Grant{Name: g.Name, Role: g.Role, Namespaces: g.Namespaces}
	}
	return set, nil
}
