package validate

import (
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/kvregistry/kvregistry/test/chaos/history"
)

// Disagreements is empty when every replica serves each engine's latest data,
// every table says the same, and every replaced process has been told.
func Disagreements(s history.Survey) []string {
	var problems []string
	report := func(format string, args ...any) { problems = append(problems, fmt.Sprintf(format, args...)) }
	if len(s.Unsettled) > 0 {
		report("%v are not settled", s.Unsettled)
	}
	if s.ReplacedStillRunning > 0 {
		report("%d processes of replaced boots have not been told", s.ReplacedStillRunning)
	}
	for _, name := range slices.Sorted(maps.Keys(s.Truth)) {
		var agreed history.Observation
		for i, replica := range slices.Sorted(maps.Keys(s.Replicas)) {
			seen := s.Replicas[replica][name]
			if i == 0 {
				agreed = seen
			}
			if !slices.Equal(seen.Workers, s.Truth[name]) {
				report("%s has %s as %+v, but its workers hold %+v", replica, name, seen, s.Truth[name])
			} else if !reflect.DeepEqual(seen, agreed) {
				report("%s has %s as %+v, and another replica as %+v", replica, name, seen, agreed)
			}
		}
		agreed.Workers = nil
		for watcher, table := range s.Tables {
			if !reflect.DeepEqual(table[name], agreed) {
				report("%s has %s as %+v, and the replicas as %+v", watcher, name, table[name], agreed)
			}
		}
	}
	return problems
}
