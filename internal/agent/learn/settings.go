package learn

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The settings that every kind of engine has under one key.
const (
	// versionKey is set once the engine has answered.
	versionKey    = "version"
	modelKey      = "model_path"
	contextKey    = "context_length"
	cacheDTypeKey = "kv_cache_dtype"
	overridesKey  = "json_model_override_args"
)

// byDefault is the source of a value that the command line leaves out.
const byDefault = "the engine's default"

// settings hold an engine's arguments under its own names, such as tp_size.
type settings map[string]setting

// setting has one or more values as text, and where they came from.
type setting struct {
	values []string
	source string
}

func (s settings) set(key, source string, values ...string) { s[key] = setting{values, source} }
func (s settings) has(key string) bool                      { return s[key].source != "" }
func (s settings) source(key string) string                 { return cmp.Or(s[key].source, byDefault) }

func (s settings) text(key string) string {
	if values := s[key].values; len(values) > 0 {
		return values[0]
	}
	return ""
}

// number is 0 for a setting that is absent or no number. The engine refuses the latter itself.
func (s settings) number(key string) int {
	n, _ := strconv.Atoi(strings.TrimSpace(s.text(key)))
	return n
}

func (s settings) size(key string) int { return max(s.number(key), 1) }
func (s settings) on(key string) bool  { return isTrue(s.text(key)) }

// decode leaves into as it is if the setting is absent.
func (s settings) decode(key string, into any) error {
	if s.text(key) == "" {
		return nil
	}
	if err := json.Unmarshal([]byte(s.text(key)), into); err != nil {
		return fmt.Errorf("%s is not the JSON object that the engine wants: %w", s.source(key), err)
	}
	return nil
}

func isTrue(text string) bool {
	return slices.Contains([]string{"true", "1", "yes", "y"}, strings.ToLower(text))
}

var versionNumbers = regexp.MustCompile(`^(\d+)\.(\d+)(?:\.(\d+))?`)

// atLeast compares the engine's version with a release. A build from
// source without tags calls itself 0.0 or 0.1, and counts as new.
func (s settings) atLeast(release ...int) bool {
	match := versionNumbers.FindStringSubmatch(s.text(versionKey))
	if match == nil {
		return false
	}
	version := make([]int, 3)
	for i := range version {
		version[i], _ = strconv.Atoi(match[i+1])
	}
	return slices.Compare(version, release) >= 0 || version[0] == 0 && version[1] <= 1
}

// numbers reads a list such as "30,31". It is nil if any entry is no number.
func numbers(list string) (all []int) {
	for entry := range strings.SplitSeq(list, ",") {
		n, err := strconv.Atoi(strings.TrimSpace(entry))
		if err != nil {
			return nil
		}
		all = append(all, n)
	}
	return all
}
