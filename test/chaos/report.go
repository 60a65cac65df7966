package chaos

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/test/chaos/history"
	"github.com/kvregistry/kvregistry/test/chaos/validate"
)

// Report is the outcome of a run.
type Report struct {
	Seed     uint64
	Etcd     string
	Duration time.Duration
	// Faults counts them by name.
	Faults map[string]int
	// Answered leaves out the requests that were Unavailable.
	Answered, Unavailable int
	// Ordered counts the answered requests that were made while etcd kept its data.
	Ordered                int
	FreshReads, StaleReads int
	Boots                  int
	// RefusedToReplaced counts the registrations and renewals that were refused to replaced boots.
	RefusedToReplaced int
	Notices           int
	// FalseDeaths counts the times that a table lost, or saw incomplete, an engine that never stopped.
	FalseDeaths int
	// Convergence has, for each survey, the time from healing to agreement.
	Convergence []time.Duration
	Violations  []validate.Violation
}

func (r *Report) count(h history.History) {
	r.Faults = map[string]int{}
	for _, f := range h.Faults {
		r.Faults[f.Name]++
	}
	boots, joined := map[string]int{}, time.Duration(0)
	if len(h.Surveys) > 0 {
		joined = h.Surveys[0].At
	}
	for _, op := range h.Ops {
		switch {
		case op.Kind == history.Notice:
			r.Notices++
			if strings.HasPrefix(op.Engine, history.SteadyPrefix) && op.Call > joined && op.Seen.State != engine.Ready {
				r.FalseDeaths++
			}
		case !op.Request():
		case op.Code == engine.CodeUnavailable:
			r.Unavailable++
		default:
			r.Answered++
		}
		switch {
		case op.Fresh():
			r.FreshReads++
		case op.Stale && !op.Indeterminate():
			r.StaleReads++
		case op.Kind == history.Register && op.Code == "":
			boots[op.Engine] = max(boots[op.Engine], op.Boot)
		case (op.Kind == history.Register || op.Kind == history.Renew) && !op.Indeterminate() && op.Code != "" && op.Boot < boots[op.Engine]:
			r.RefusedToReplaced++
		}
	}
	for _, n := range boots {
		r.Boots += n
	}
	for _, segment := range h.Segments() {
		for _, op := range segment.Ops {
			if op.Request() && op.Code != engine.CodeUnavailable {
				r.Ordered++
			}
		}
	}
}

// Breaches counts the violations by kind.
func (r *Report) Breaches() map[validate.Breach]int {
	counts := map[validate.Breach]int{}
	for _, v := range r.Violations {
		counts[v.Breach]++
	}
	return counts
}

func (r *Report) String() string {
	var out strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&out, format+"\n", args...) }
	line("seed %d, etcd %s, %v", r.Seed, r.Etcd, r.Duration.Round(time.Second))
	total := 0
	for _, name := range slices.Sorted(maps.Keys(r.Faults)) {
		line("%8d  %s", r.Faults[name], name)
		total += r.Faults[name]
	}
	line("%8d  faults in all", total)
	line("%8d  operations answered, and %d more unavailable", r.Answered, r.Unavailable)
	line("%8d  of them while etcd kept its data", r.Ordered)
	line("%8d  fresh reads, and %d marked stale", r.FreshReads, r.StaleReads)
	line("%8d  boots", r.Boots)
	line("%8d  registrations and renewals refused to replaced boots", r.RefusedToReplaced)
	line("%8d  changes in watchers' tables, of which %d wrongly took a live engine out", r.Notices, r.FalseDeaths)
	if times := slices.Sorted(slices.Values(r.Convergence)); len(times) > 0 {
		line("%8d  surveys; agreement after %.1f s at the median, %.1f s at most", len(times), times[len(times)/2].Seconds(), times[len(times)-1].Seconds())
	}
	line("%8d  violations", len(r.Violations))
	shown := map[validate.Breach]int{}
	for _, v := range r.Violations {
		shown[v.Breach]++
		if shown[v.Breach] <= 3 {
			line("  %v", v)
		}
	}
	return out.String()
}

// keepEvidence copies the history and the processes' logs to dir.
func keepEvidence(dir string, h history.History, clusterDir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	data, err := json.Marshal(h)
	err = errors.Join(err, os.WriteFile(filepath.Join(dir, "history.json"), data, 0o644))
	logs, _ := filepath.Glob(filepath.Join(clusterDir, "*.log")) // The pattern is well formed.
	for _, path := range logs {
		data, failed := os.ReadFile(path)
		err = errors.Join(err, failed, os.WriteFile(filepath.Join(dir, filepath.Base(path)), data, 0o644))
	}
	return err
}
