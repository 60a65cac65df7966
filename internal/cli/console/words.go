package console

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// shortDuration gives a duration in one unit, or two where that would be too coarse.
func shortDuration(d time.Duration) string {
	switch s := int(max(d, 0).Seconds()); {
	case s < 120:
		return fmt.Sprintf("%ds", s)
	case s < 3600:
		return fmt.Sprintf("%dm", s/60)
	case s < 48*3600:
		return fmt.Sprintf("%dh%02dm", s/3600, s/60%60)
	default:
		return fmt.Sprintf("%dd", s/86400)
	}
}

func ago(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return shortDuration(time.Since(t)) + " ago"
}

func timestamp(t time.Time) string {
	return fmt.Sprintf("%s (%s)", t.UTC().Format(time.RFC3339), ago(t))
}

// shortID is the start of a boot id or version: enough to tell two apart by eye.
func shortID(id string) string { return fmt.Sprintf("%.8s", id) }

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// joinFirst joins the first items, and counts the rest.
func joinFirst(items []string, most int) string {
	if len(items) <= most {
		return strings.Join(items, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
}

// joinNonEmpty joins the parts that are not empty.
func joinNonEmpty(parts ...string) string {
	return strings.Join(slices.DeleteFunc(parts, func(s string) bool { return s == "" }), ", ")
}

func either(condition bool, yes, no string) string {
	if condition {
		return yes
	}
	return no
}

// unlessZero formats v, or gives "" for a value that is not given.
func unlessZero[T comparable](format string, v T) string {
	if v == *new(T) {
		return ""
	}
	return fmt.Sprintf(format, v)
}

func keyValues[V any](m map[string]V) string {
	var list []string
	for _, key := range slices.Sorted(maps.Keys(m)) {
		list = append(list, fmt.Sprintf("%s=%v", key, m[key]))
	}
	return strings.Join(list, ",")
}

// modelName names a model with its revision.
func modelName(m engine.Model) string { return m.Name + unlessZero("@%s", m.Revision) }

// onOrOff gives "" for a setting that is not given.
func onOrOff(setting *bool) string {
	if setting == nil {
		return ""
	}
	return either(*setting, "on", "off")
}

func layout(p engine.Parallel) string {
	return strings.Join(usedAxes(p, "%s%d", p.DP, p.PP, p.TP, p.PCP, p.DCP), "x")
}

func rankName(p engine.Parallel, r engine.Rank) string {
	return strings.Join(usedAxes(p, "%s=%d", r.DP, r.PP, r.TP, r.PCP), "/")
}

// usedAxes formats each axis's name with its value, leaving out those of size 1 other than tp.
func usedAxes(p engine.Parallel, format string, values ...int) (parts []string) {
	names, sizes := []string{"dp", "pp", "tp", "pcp", "dcp"}, []int{p.DP, p.PP, p.TP, p.PCP, p.DCP}
	for i, value := range values {
		if sizes[i] > 1 || names[i] == "tp" {
			parts = append(parts, fmt.Sprintf(format, names[i], value))
		}
	}
	return parts
}

// stateReason explains an engine's state in a few words, naming at most the given number of ranks.
func stateReason(s *engine.Summary, ranks int) string {
	if s.State != engine.Incomplete || len(s.Missing) == 0 || s.Reason == engine.ReasonStarting && len(s.Hosts) == 0 {
		return joinNonEmpty(s.Reason+unlessZero(" by boot %s", shortID(s.SupersededBy))+unlessZero(" by %s", holder(s)), string(s.Work))
	}
	names := make([]string, len(s.Missing))
	for i, r := range s.Missing {
		names[i] = rankName(s.Parallel, r)
	}
	return joinNonEmpty(s.Reason, "missing "+joinFirst(names, ranks))
}

// holder names the engine that has this one's endpoint, where that is the reason for its state.
func holder(s *engine.Summary) string { return either(s.EndpointTaken(), s.EndpointHolder, "") }

// knownLayout is empty while the sizes may be mere defaults.
func knownLayout(s *engine.Summary) string {
	return either(s.Provisional && s.Parallel.Size() == 1, "", layout(s.Parallel))
}

func state(s *engine.Summary, ranks int) string {
	return string(s.State) + unlessZero(" (%s)", stateReason(s, ranks))
}
