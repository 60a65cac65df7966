package specfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/big"
	"reflect"
	"regexp"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"go.yaml.in/yaml/v3"
)

const (
	maxDepth = 64
	// maxKeys bounds a mapping, as the YAML library compares each key with every other.
	maxKeys = 4096
)

// leadingZero matches digits that would lose one as a number, such as a commit.
var leadingZero = regexp.MustCompile(`^[-+]?0[0-9_]`)

// decodeYAML reads one document, and returns it as the body of a request.
//
// The library resolves merges and repeated keys. It cannot fill a File itself: it would cut
// 1.5 to 1, read 05600 as octal, and refuse the numbers in quotes that a body may have.
func decodeYAML(text []byte) ([]byte, error) {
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
	left := budget(min(maxBytes, 1<<20+256*len(text)))
	body, err := left.value(root, reflect.TypeFor[File](), 0)
	if err != nil {
		return nil, err
	}
	return json.Marshal(body, json.Deterministic(true))
}

// budget is how many more bytes the aliases may expand a file to.
type budget int

// value returns n for a field of type t, which is nil where anything goes.
func (left *budget) value(n *yaml.Node, t reflect.Type, depth int) (_ any, err error) {
	*left -= budget(1 + len(n.Value))
	if depth > maxDepth || *left < 0 {
		return nil, fmt.Errorf("line %d nests or expands too far: check the aliases", n.Line)
	}
	switch n.Kind {
	case yaml.AliasNode:
		return left.value(n.Alias, t, depth+1)
	case yaml.SequenceNode:
		items := make([]any, len(n.Content))
		for i := 0; i < len(items) && err == nil; i++ {
			items[i], err = left.value(n.Content[i], memberType(t, ""), depth+1)
		}
		return items, err
	case yaml.MappingNode:
		if len(n.Content) > 2*maxKeys {
			return nil, fmt.Errorf("line %d starts a mapping of over %d keys", n.Line, maxKeys)
		}
		var nodes map[string]yaml.Node
		if err := n.Decode(&nodes); err != nil {
			return nil, err
		}
		members := map[string]any{}
		for key, node := range nodes {
			if node.ShortTag() == "!!null" && node.Value == "" && strings.ContainsAny(key, ":=") {
				return nil, fmt.Errorf("%q on line %d has no value: write key: value, with a space after the colon", key, node.Line)
			}
			members[key], err = left.value(&node, memberType(t, key), depth+1)
			if err != nil {
				return nil, err
			}
		}
		return members, nil
	default:
		return scalar(n, t), nil
	}
}

func memberType(t reflect.Type, key string) reflect.Type {
	switch {
	case t == nil:
	case t.Kind() == reflect.Pointer:
		return memberType(t.Elem(), key)
	case t.Kind() == reflect.Map, t.Kind() == reflect.Slice:
		return t.Elem()
	case t.Kind() == reflect.Struct:
		for _, field := range reflect.VisibleFields(t) {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name == key && name != "extra" {
				return field.Type
			}
		}
	}
	return nil
}

// scalar falls back on text, which the body's decoder takes or refuses by name. No number passes through a float.
func scalar(n *yaml.Node, t reflect.Type) any {
	var truth bool
	switch tag := n.ShortTag(); {
	case tag == "!!null":
		return nil
	case t == nil && leadingZero.MatchString(n.Value), t != nil && (t.Kind() == reflect.String || t.Kind() == reflect.Slice):
	case (tag == "!!bool" || t == reflect.TypeFor[bool]() || t == reflect.TypeFor[*bool]()) && n.Decode(&truth) == nil:
		return truth
	case tag == "!!int", tag == "!!float":
		digits := strings.ReplaceAll(n.Value, "_", "")
		for _, base := range [...]int{10, 0} { // 10 first, as a leading zero is padding and not octal.
			if whole, ok := new(big.Int).SetString(digits, base); ok {
				return jsontext.Value(whole.String())
			}
		}
		if number := jsontext.Value(digits); number.IsValid() {
			return number
		}
	}
	return n.Value
}
