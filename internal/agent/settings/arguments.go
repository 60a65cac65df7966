package settings

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Grammar has the flags of an engine that the agent reads. Each entry lists one flag's
// spellings, after the key of its setting and a colon if that is not the first spelling.
//
// Python's argparse takes any unique prefix for a flag. In a command that the engine accepts,
// a prefix of one of these flags therefore means that flag, unless it is another flag in full.
// So of the engine's other flags, only those that are such a prefix need an entry.
type Grammar struct {
	Single, Lists, Switches []string
}

type arity int

const (
	noValue arity = iota
	oneValue
	manyValues
)

type option struct {
	key   string
	arity arity
	// state is what a switch sets.
	state string
}

func (g Grammar) options() map[string]option {
	all := map[string]option{}
	for takes, entries := range map[arity][]string{noValue: g.Switches, oneValue: g.Single, manyValues: g.Lists} {
		for _, entry := range entries {
			spellings := strings.Fields(entry)
			key := strings.ReplaceAll(strings.Trim(spellings[0], "-:"), "-", "_")
			for _, spelling := range spellings {
				all[spelling] = option{key, takes, "true"}
				if name, long := strings.CutPrefix(spelling, "--"); long && takes == noValue {
					all["--no-"+name] = option{key, takes, "false"}
				}
			}
		}
	}
	return all
}

// Keys lists the keys of the grammar's settings, some of them twice.
func (g Grammar) Keys() (keys []string) {
	for _, o := range g.options() {
		keys = append(keys, o.key)
	}
	return keys
}

// parser reads arguments as vLLM's parser does, which accepts all that SGLang's does.
type parser struct {
	options    map[string]option
	settings   Settings
	positional []string
	// dotted has the objects that flags such as --kv-transfer-config.kv_role build. Each replaces the flag's plain value.
	dotted map[string]map[string]any
}

// Parse reads a command line over its --config file. A positional model wins over the flag, as in both engines.
func (g Grammar) Parse(args []string) (Settings, error) {
	p := &parser{options: g.options(), settings: Settings{}, dotted: map[string]map[string]any{}}
	// Neither engine opens the file for --config=FILE or an abbreviation.
	if i := slices.Index(args, "--config"); i >= 0 {
		if i == len(args)-1 {
			return nil, errors.New("--config names no file")
		}
		entries, err := readConfigFile(args[i+1])
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			p.readEntry(entry, args[i+1])
		}
		args = slices.Concat(args[:i], args[i+2:])
	}
	p.read(args, func(flag string) string { return "the engine's " + flag })
	for key, object := range p.dotted {
		text, _ := json.Marshal(object) // It was decoded from JSON.
		p.settings.Set(key, p.settings.Source(key), string(text))
	}
	if len(p.positional) > 0 {
		p.settings.Set(ModelKey, "the engine's model argument", p.positional[0])
	}
	return p.settings, nil
}

func (p *parser) readEntry(entry configEntry, path string) {
	source := func(string) string { return fmt.Sprintf("%s in %s", entry.key, path) }
	if o, ok := p.find("--" + entry.key); ok && o.arity == noValue && !IsTrue(entry.values[0]) {
		p.settings.Set(o.key, source(""), "false")
		return
	}
	p.read(append([]string{"--" + entry.key}, entry.values...), source)
	p.positional = nil
}

func (p *parser) read(args []string, source func(flag string) string) {
	for len(args) > 0 {
		word := args[0]
		args = args[1:]
		if !isFlag(word) {
			p.positional = append(p.positional, word)
			continue
		}
		flag, attached, isAttached := strings.Cut(word, "=")
		flag, path, isDotted := strings.Cut(flag, ".")
		o, known := p.find(flag)
		values := []string{attached}
		if !isAttached {
			n := valueCount(args, o, known)
			values, args = args[:n], args[n:]
		}
		switch {
		case !known:
		case o.arity == noValue:
			p.settings.Set(o.key, source(flag), o.state)
		case len(values) == 0:
		case isDotted:
			p.settings.Set(o.key, source(flag))
			p.dotted[o.key] = withMember(p.dotted[o.key], path, values[0])
		default:
			p.settings.Set(o.key, source(flag), values...)
		}
	}
}

// valueCount gives an unknown flag all the words up to the next flag.
func valueCount(args []string, o option, known bool) int {
	n := slices.IndexFunc(args, isFlag)
	if n < 0 {
		n = len(args)
	}
	if known && o.arity != manyValues {
		return min(n, int(o.arity))
	}
	return n
}

func isFlag(word string) bool {
	name, _, _ := strings.Cut(word, "=")
	return len(name) > 1 && name[0] == '-' && (name[1] < '0' || name[1] > '9') && !strings.Contains(name, " ")
}

func (p *parser) find(flag string) (found option, ok bool) {
	flag = strings.ReplaceAll(flag, "_", "-")
	if o, exact := p.options[flag]; exact || !strings.HasPrefix(flag, "--") {
		return o, exact
	}
	for spelling := range p.options {
		if !strings.HasPrefix(spelling, flag) {
			continue
		}
		if ok && p.options[spelling] != found {
			return option{}, false
		}
		found, ok = p.options[spelling], true
	}
	return found, ok
}

// withMember sets a member by its dotted path. The value is JSON or else text, and a final + appends to a list.
func withMember(object map[string]any, path, text string) map[string]any {
	if object == nil {
		object = map[string]any{}
	}
	key, rest, nested := strings.Cut(path, ".")
	key, appends := strings.CutSuffix(key, "+")
	var value any
	switch {
	case nested:
		inner, _ := object[key].(map[string]any)
		value = withMember(inner, rest, text)
	case appends:
		var list []any
		for item := range strings.SplitSeq(text, ",") {
			list = append(list, item)
		}
		value = list
	case json.Unmarshal([]byte(text), &value) != nil:
		value = text
	}
	if nested {
		object[key] = value
	} else {
		object[key] = Merged(object[key], value)
	}
	return object
}

// Merged joins two objects or two lists. Otherwise the later value stands.
func Merged(earlier, later any) any {
	switch old := earlier.(type) {
	case map[string]any:
		if members, ok := later.(map[string]any); ok {
			for key, value := range members {
				old[key] = Merged(old[key], value)
			}
			return old
		}
	case []any:
		if items, ok := later.([]any); ok {
			return append(old, items...)
		}
	}
	return later
}
