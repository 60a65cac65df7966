// Package token keeps the file of bearer tokens. It stores only their hashes.
package token

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/engine"
)

// Role says what a token may do. Each includes those before it.
type Role string

// The roles.
const (
	Router Role = "router"
	Worker Role = "worker"
	Admin  Role = "admin"
)

// AllNamespaces in a grant stands for every namespace.
const AllNamespaces = "*"

func (r Role) level() int { return slices.Index([]Role{Router, Worker, Admin}, r) }

// Includes reports whether r may do all that other may.
func (r Role) Includes(other Role) bool { return r.level() >= other.level() }

// Grant is what one token may do.
type Grant struct {
	Name       string   `yaml:"name"`
	Role       Role     `yaml:"role"`
	Namespaces []string `yaml:"namespaces,flow"`
	// SHA256 is enough, as a token is random and too long to guess.
	SHA256 string `yaml:"sha256"`
}

// Covers reports whether the grant extends to a namespace.
func (g *Grant) Covers(namespace string) bool {
	return slices.Contains(g.Namespaces, namespace) || slices.Contains(g.Namespaces, AllNamespaces)
}

func (g *Grant) check() error {
	if err := engine.CheckName("name", g.Name); err != nil {
		return err
	}
	if g.Role = Role(strings.ToLower(string(g.Role))); g.Role.level() < 0 {
		return fmt.Errorf("role is %q: want router, worker or admin", g.Role)
	}
	if len(g.Namespaces) == 0 {
		return fmt.Errorf("namespaces is empty: name some, or %q for all", AllNamespaces)
	}
	for _, namespace := range g.Namespaces {
		if err := engine.CheckName("a namespace", namespace); err != nil && namespace != AllNamespaces {
			return err
		}
	}
	return nil
}

// Set is the tokens of one file, by hash.
type Set map[[sha256.Size]byte]*Grant

// Find returns a token's grant, or nil.
func (s Set) Find(secret string) *Grant { return s[sha256.Sum256([]byte(secret))] }

// Parse reads a token file, in YAML or JSON.
func Parse(data []byte) (Set, error) {
	var file struct {
		Tokens *[]Grant `yaml:"tokens"`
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
		set[[sha256.Size]byte(sum)] = g
	}
	return set, nil
}
