// Package settings reads the flags of a Python engine, from its command line and its --config file.
package settings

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
	// VersionKey is set once the engine has answered.
	VersionKey    = "version"
	ModelKey      = "model_path"
	ContextKey    = "context_length"
	CacheDTypeKey = "kv_cache_dtype"
	OverridesKey  = "json_model_override_args"
)

// ByDefault is the source of a value that the command line leaves out.
const ByDefault = "the engine's default"

// Settings hold an engine's arguments under its own names, such as tp_size.
type Settings map[string]Setting

// Setting has one or more values as text, and where they came from.
type Setting struct {
	Values []string
	Source string
}

// Set replaces a setting.
func (s Settings) Set(key, source string, values ...string) { s[key] = Setting{values, source} }

// Has reports whether a setting was given or told.
func (s Settings) Has(key string) bool { return s[key].Source != "" }

// Source says where a setting came from.
func (s Settings) Source(key string) string { return cmp.Or(s[key].Source, ByDefault) }

// Text is a setting's first value, or "".
func (s Settings) Text(key string) string {
	if values := s[key].Values; len(values) > 0 {
		return values[0]
	}
	return ""
}

// Number is 0 for a setting that is absent or no number. The engine refuses the latter itself.
func (s Settings) Number(key string) int {
	n, _ := strconv.Atoi(strings.TrimSpace(s.Text(key)))
	return n
}

// Size is a Number whose default is 1.
func (s Settings) Size(key string) int { return max(s.Number(key), 1) }

// On reports whether a switch is set.
func (s Settings) On(key string) bool { return IsTrue(s.Text(key)) }

// Decode leaves into as it is if the setting is absent.
func (s Settings) Decode(key string, into any) error {
	if s.Text(key) == "" {
		return nil
	}
	if err := json.Unmarshal([]byte(s.Text(key)), into); err != nil {
		return fmt.Errorf("%s is not the JSON object that the engine wants: %w", s.Source(key), err)
	}
	return nil
}

// IsTrue reads a truth value as the engines do.
func IsTrue(text string) bool {
	return slices.Contains([]string{"true", "1", "yes", "y"}, strings.ToLower(text))
}

var versionNumbers = regexp.MustCompile(`^(\d+)\.(\d+)(?:\.(\d+))?`)

// AtLeast compares the engine's version with a release. A build from
// source without tags calls itself 0.0 or 0.1, and counts as new.
func (s Settings) AtLeast(release ...int) bool {
	match := versionNumbers.FindStringSubmatch(s.Text(VersionKey))
	if match == nil {
		return false
	}
	version := make([]int, 3)
	for i := range version {
		version[i], _ = strconv.Atoi(match[i+1])
	}
	return slices.Compare(version, release) >= 0 || version[0] == 0 && version[1] <= 1
}

// Numbers reads a list such as "30,31". It is nil if any entry is no number.
func Numbers(list string) (all []int) {
	for entry := range strings.SplitSeq(list, ",") {
		n, err := strconv.Atoi(strings.TrimSpace(entry))
		if err != nil {
			return nil
		}
		all = append(all, n)
	}
	return all
}
