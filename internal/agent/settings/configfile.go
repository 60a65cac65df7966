package settings

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// configEntry is one key of an engine's --config file, with the words that the engine makes of its value.
type configEntry struct {
	key    string
	values []string
}

// quoted matches where YAML's errors repeat the file's text, which may be a key.
var quoted = regexp.MustCompile("`[^`]*`|'[^']{2,}'")

func readConfigFile(path string) (entries []configEntry, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("--config: %w", err)
	}
	var root yaml.Node
	var members map[string]yaml.Node
	err = yaml.Unmarshal(text, &root)
	if err == nil {
		keepLastDuplicates(&root)
		err = root.Decode(&members)
	}
	for _, key := range slices.Sorted(maps.Keys(members)) {
		node := members[key]
		if values := words(&node); len(values) > 0 {
			entries = append(entries, configEntry{key, values})
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%s is not a YAML mapping of flags to values: %s", path, quoted.ReplaceAllString(err.Error(), "..."))
	}
	return entries, nil
}

// keepLastDuplicates does as PyYAML, where our decoder would refuse the file.
func keepLastDuplicates(n *yaml.Node) {
	for _, child := range n.Content {
		keepLastDuplicates(child)
	}
	if n.Kind != yaml.MappingNode {
		return
	}
	var kept []*yaml.Node
	valueAt := map[string]int{}
	for pair := range slices.Chunk(n.Content, 2) {
		if i, seen := valueAt[pair[0].Value]; seen {
			kept[i] = pair[1]
			continue
		}
		kept = append(kept, pair...)
		valueAt[pair[0].Value] = len(kept) - 1
	}
	n.Content = kept
}

func words(n *yaml.Node) []string {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	var value any
	switch {
	case n.Decode(&value) != nil || value == nil:
		return nil
	case n.Kind == yaml.MappingNode:
		text, _ := json.Marshal(value) // With keys that are not text it is empty, and counts as absent.
		return []string{string(text)}
	case n.Kind == yaml.SequenceNode:
		var all []string
		for _, item := range n.Content {
			all = append(all, words(item)...)
		}
		return all
	case n.ShortTag() == "!!int":
		return []string{fmt.Sprint(value)}
	case n.Style == 0 && strings.EqualFold(n.Value, "on"): // PyYAML reads YAML 1.1.
		return []string{"true"}
	}
	return []string{n.Value}
}
