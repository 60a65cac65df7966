package feed

import (
	"fmt"
	"log/slog"
	"slices"
	"strings"
)

// journal logs each thing once, for as long as the steps repeat it.
type journal struct {
	log            *slog.Logger
	logged, warned map[string]bool
}

// decision logs the changes and the engines that are left out, and returns the decision's problems.
func (j *journal) decision(d Decision) (problems []string) {
	current := map[string]bool{}
	isNew := func(parts ...any) bool {
		line := fmt.Sprintln(parts...)
		current[line] = true
		return !j.logged[line]
	}
	info := func(message string, details ...any) {
		if isNew(message, details) {
			j.log.Info(message, details...)
		}
	}
	change := func(action string, w Worker, more ...any) {
		details := []any{"url", w.URL, "role", string(w.Role), "boots", w.Boots.String()}
		if w.Pool != "" {
			details = append(details, "pool", w.Pool)
		}
		info(action+" a worker", append(details, more...)...)
	}
	for _, v := range d.Verified {
		if v.Doubt == "" {
			j.log.Info("a real request has worked", "engine", v.Engine, "with", v.With)
		} else {
			j.log.Warn("an engine goes unverified", "engine", v.Engine, "reason", v.Doubt)
		}
	}
	for _, r := range d.Remove {
		change("removing", r.Worker, "cause", r.Cause)
	}
	for _, h := range d.HandOvers {
		info("switching pools", "from", names(h.From), "to", names(h.To))
	}
	for _, w := range d.Add {
		change("adding", w)
	}
	for _, w := range d.Relabel {
		change("relabelling", w)
	}
	// The worker that an engine fails with may change while the reason stays.
	mismatch := func(message string, e Exclusion) {
		if isNew(e.Engine, e.URL, e.Reason) {
			j.log.Warn(message, "engine", e.Engine, "url", e.URL, "against", e.Against, "reason", e.Reason)
		}
	}
	for _, e := range d.Mismatched {
		mismatch("an engine is fed although requests will fail", e)
	}
	problems = slices.Clone(d.Warnings)
	for _, e := range d.LeftOut {
		switch e.Kind {
		case Held:
			mismatch("an engine is held back", e)
		case Failed:
			mismatch(fmt.Sprintf("an engine is held back, as it fails real requests on the %s leg", e.Leg), e)
		case Waiting:
			info("an engine is waiting", "engine", e.Engine, "url", e.URL, "reason", e.Reason)
		case Refused:
			problems = append(problems, LeftOut(e.Engine, e.URL, e.Reason).Error())
		}
	}
	j.logged = current
	return problems
}

// LeftOut is the problem of an engine that a router cannot take.
func LeftOut(name, url, reason string) error {
	if url != "" {
		name += " at " + url
	}
	return fmt.Errorf("engine %s is left out: %s", name, reason)
}

func names(workers []Worker) string {
	list := make([]string, len(workers))
	for i, w := range workers {
		list[i] = w.Name()
	}
	return strings.Join(slices.Compact(list), " ")
}

// problems logs the new ones, and returns how many there are.
func (j *journal) problems(all []string) int {
	current := map[string]bool{}
	for _, text := range all {
		if !j.warned[text] && !current[text] {
			j.log.Warn(text)
		}
		current[text] = true
	}
	if len(current) == 0 && len(j.warned) > 0 {
		j.log.Info("the earlier problems are over")
	}
	j.warned = current
	return len(current)
}
