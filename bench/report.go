package main

import (
	"fmt"
	"math"
	"runtime"
	"strings"
	"time"
)

// row is one line of the table. A zero ratio or goal is left out.
type row struct {
	what, got, baseline string
	ratio               float64
	goal                goal
	// spread is the least and the greatest ratio of single rounds, if there were rounds.
	spread [2]float64
	// headline rows come first on the page.
	headline bool
}

type goal struct {
	text string
	met  bool
}

func atLeast(least float64) func(ratio float64) goal {
	return func(ratio float64) goal { return goal{fmt.Sprintf("at least %gx", least), ratio >= least} }
}

func atMost(most float64) func(ratio float64) goal {
	return func(ratio float64) goal { return goal{fmt.Sprintf("at most %gx", most), ratio <= most} }
}

func (g goal) verdict() string {
	if g.met {
		return "met"
	}
	return "missed"
}

func (r row) ratioText() string {
	switch {
	case r.ratio == 0:
		return ""
	case r.spread[1] == 0:
		return digits(r.ratio) + "x"
	default:
		return fmt.Sprintf("%sx (%s to %s)", digits(r.ratio), digits(r.spread[0]), digits(r.spread[1]))
	}
}

// headline marks the rows that report adds.
func (b *bench) headline(report func()) {
	b.inHeadline = true
	report()
	b.inHeadline = false
}

// report adds a row, and prints it at once.
func (b *bench) report(r row) {
	r.headline = b.inHeadline
	b.rows = append(b.rows, r)
	text := fmt.Sprintf("%s\n    %s\n", r.what, r.got)
	if r.baseline != "" {
		text += "    against " + r.baseline + "\n"
	}
	var verdict []string
	if r.ratio != 0 {
		verdict = append(verdict, r.ratioText())
	}
	if r.goal.text != "" {
		verdict = append(verdict, "goal "+r.goal.text+": "+strings.ToUpper(r.goal.verdict()))
	}
	if verdict != nil {
		text += "    " + strings.Join(verdict, "; ") + "\n"
	}
	b.progress.print(text)
}

// compare reports two contenders' rates. want may be nil.
func (b *bench) compare(what string, ours, theirs *contender, want func(ratio float64) goal) {
	r := row{what: what, got: ours.String(), baseline: theirs.name + ": " + theirs.String(), ratio: ours.rate() / theirs.rate()}
	if len(ours.rates) == len(theirs.rates) {
		r.spread = [2]float64{math.Inf(1), 0}
		for i := range ours.rates {
			ratio := ours.rates[i] / theirs.rates[i]
			r.spread = [2]float64{min(r.spread[0], ratio), max(r.spread[1], ratio)}
		}
	}
	if want != nil {
		r.goal = want(r.ratio)
	}
	b.report(r)
}

func (b *bench) score() string {
	goals, missed := 0, ""
	for _, r := range b.rows {
		if r.goal.text == "" {
			continue
		}
		goals++
		if !r.goal.met {
			missed += "\n    missed: " + r.what
		}
	}
	return fmt.Sprintf("%d of %d goals met.%s", goals-strings.Count(missed, "\n"), goals, missed)
}

// setting says what the figures were measured on, and with which flags.
func (b *bench) setting() string {
	memory, _ := kibibytes("/proc/meminfo", "MemTotal") // The measures have read /proc already.
	text := fmt.Sprintf("Measured on %s in %v: %d cores (%s), %s, %s/%s, %s, etcd %s; load average %s at the start.\nScale %g, %d connections, median of %d turns of %v, a pool of %d.",
		b.began.Format(time.DateOnly), time.Since(b.began).Round(time.Second), runtime.NumCPU(), procField("/proc/cpuinfo", "model name"), size(memory),
		runtime.GOOS, runtime.GOARCH, runtime.Version(), b.etcdVersion, b.load, b.scale, b.connections, b.repeats, b.round, b.pool)
	if b.serverFlags != "" {
		text += " Server flags: `" + b.serverFlags + "`."
	}
	if b.profiles != "" {
		text += " The profiler was on."
	}
	if b.scale < 1 {
		text += "\n**The goals are for scale 1, so their verdicts here prove nothing.**"
	}
	return text
}
