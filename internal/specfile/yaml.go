package specfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/big"
	"reflect"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	maxDepth = 64
	// Aliases may expand a file to this many values, plus some for each of its bytes.
	baseSteps, stepsPerByte = 1 << 16, 64
)

// yamlToJSON converts one document. The type of the field that a scalar is for
// decides how it is read, so `revision: 0123456` stays text and no address passes
// through a float.
func yamlToJSON(text []byte) ([]byte, error) {
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, fmt.Errorf("the file is neither JSON nor YAML: %w", err)
		}
		if document.Content[0].ShortTag() == "!!null" {
			continue
		}
		if root != nil {
			return nil, fmt.Errorf("line %d starts a second YAML document: a file holds one registration", document.Line)
		}
		root = document.Content[0]
	}
	if root == nil {
		return nil, errors.New("the file is empty: want a registration in JSON or YAML")
	}
	c := converter{steps: baseSteps + stepsPerByte*len(text)}
	err := c.value(root, reflect.TypeFor[File](), 0)
	return c.out, err
}

type converter struct {
	out   []byte
	steps int // How many more values may be visited.
}

func (c *converter) step(n *yaml.Node, depth int) error {
	c.steps--
	if depth > maxDepth || c.steps < 0 || len(c.out) > maxBytes {
		return fmt.Errorf("line %d nests or expands too far: check the aliases", n.Line)
	}
	return nil
}

// value writes n as JSON for a Go value of type t, which is nil where anything goes.
func (c *converter) value(n *yaml.Node, t reflect.Type, depth int) error {
	if err := c.step(n, depth); err != nil {
		return err
	}
	if t != nil && t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t == reflect.TypeFor[json.RawMessage]() {
		t = nil
	}
	switch n.Kind {
	case yaml.AliasNode:
		return c.value(n.Alias, t, depth+1)
	case yaml.MappingNode:
		c.out = append(c.out, '{')
		if err := c.members(n, t, depth, map[string]bool{}); err != nil {
			return err
		}
		c.out = append(bytes.TrimSuffix(c.out, []byte(",")), '}')
	case yaml.SequenceNode:
		c.out = append(c.out, '[')
		for _, item := range n.Content {
			if err := c.value(item, memberType(t, ""), depth+1); err != nil {
				return err
			}
			c.out = append(c.out, ',')
		}
		c.out = append(bytes.TrimSuffix(c.out, []byte(",")), ']')
	default:
		c.out = append(c.out, scalar(n, t)...)
	}
	return nil
}

// members writes a mapping's own members, and then those merged in with "<<".
func (c *converter) members(n *yaml.Node, t reflect.Type, depth int, written map[string]bool) error {
	var merges []*yaml.Node
	own := map[string]bool{}
	for i := 0; i < len(n.Content); i += 2 {
		key, value := n.Content[i], n.Content[i+1]
		switch {
		case key.ShortTag() == "!!merge" && value.Kind == yaml.SequenceNode:
			merges = append(merges, value.Content...)
		case key.ShortTag() == "!!merge":
			merges = append(merges, value)
		case key.Kind != yaml.ScalarNode:
			return fmt.Errorf("line %d has a key that is not plain text", key.Line)
		case value.ShortTag() == "!!null" && value.Value == "" && strings.ContainsAny(key.Value, ":="):
			return fmt.Errorf("%q on line %d is a key without a value: write key: value, with a space after the colon", key.Value, key.Line)
		case own[key.Value]:
			return fmt.Errorf("%q is given twice (line %d): remove one", key.Value, key.Line)
		case !written[key.Value]:
			own[key.Value], written[key.Value] = true, true
			c.out = append(append(c.out, quote(key.Value)...), ':')
			if err := c.value(value, memberType(t, key.Value), depth+1); err != nil {
				return err
			}
			c.out = append(c.out, ',')
		}
	}
	for _, merged := range merges {
		if merged.Kind == yaml.AliasNode {
			merged = merged.Alias
		}
		if merged.Kind != yaml.MappingNode {
			return fmt.Errorf("line %d: only a mapping can be merged with <<", merged.Line)
		}
		if err := c.step(merged, depth); err != nil {
			return err
		}
		if err := c.members(merged, t, depth+1, written); err != nil {
			return err
		}
	}
	return nil
}

func memberType(t reflect.Type, key string) reflect.Type {
	switch {
	case t == nil:
	case t.Kind() == reflect.Map, t.Kind() == reflect.Slice:
		return t.Elem()
	case t.Kind() == reflect.Struct:
		for _, field := range reflect.VisibleFields(t) {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name == key {
				return field.Type
			}
		}
	}
	return nil
}

// leadingZero matches digits that would lose one as a number. Where no type says otherwise, they are text, such as a commit.
var leadingZero = regexp.MustCompile(`^[-+]?0[0-9_]`)

// scalar falls back on a string, which decoding then takes or refuses by name.
func scalar(n *yaml.Node, t reflect.Type) string {
	kind := reflect.Invalid
	if t != nil {
		kind = t.Kind()
	}
	var truth bool
	switch tag := n.ShortTag(); {
	case tag == "!!null":
		return "null"
	case kind == reflect.String, kind == reflect.Slice:
	case t == nil && (tag == "!!int" || tag == "!!float") && leadingZero.MatchString(n.Value):
	case (kind == reflect.Bool || tag == "!!bool") && n.Decode(&truth) == nil:
		return fmt.Sprint(truth)
	case tag == "!!int", tag == "!!float":
		digits := strings.ReplaceAll(n.Value, "_", "")
		for _, base := range [...]int{10, 0} { // 10 first, as a leading zero is padding and not octal.
			if whole, ok := new(big.Int).SetString(digits, base); ok {
				return whole.String()
			}
		}
		if json.Valid([]byte(digits)) {
			return digits
		}
	}
	return quote(n.Value)
}

func quote(s string) string {
	quoted, _ := json.Marshal(s) // A string always encodes.
	return string(quoted)
}
