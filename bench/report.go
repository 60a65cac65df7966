package main

import (
	"fmt"
	"math"
	"runtime"
	"time"
)

// row is one line of the table. A zero ratio is left out.
type row struct {
	what, got, baseline string
	ratio               float64
	// spread is the least and the greatest ratio of single rounds, if there were rounds.
	spread [2]float64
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

// report adds a row, and prints it at once.
func (b *bench) report(r row) {
	b.rows = append(b.rows, r)
	text := fmt.Sprintf("%s\n    %s\n", r.what, r.got)
	if r.baseline != "" {
		text += "    against " + r.baseline + ": " + r.ratioText() + "\n"
	}
	b.progress.print(text)
}

// compare reports two contenders' rates.
func (b *bench) compare(what string, ours, theirs *contender) {
	r := row{what: what, got: ours.String(), baseline: theirs.name + ": " + theirs.String(), ratio: ours.rate() / theirs.rate()}
	if len(ours.rates) == len(theirs.rates) {
		r.spread = [2]float64{math.Inf(1), 0}
		for i := range ours.rates {
			ratio := ours.rates[i] / theirs.rates[i]
			r.spread = [2]float64{min(r.spread[0], ratio), max(r.spread[1], ratio)}
		}
	}
	b.report(r)
}

// setting says what the figures were measured on, and with which flags.
func (b *bench) setting() string {
	memory, _ := kibibytes("/proc/meminfo", "MemTotal") // The measures have read /proc already.
	text := fmt.Sprintf("Measured on %s in %v: %d cores (%s), %s, %s/%s, %s, etcd %s; load average %s at the start.\n",
		b.began.Format(time.DateOnly), time.Since(b.began).Round(time.Second), runtime.NumCPU(), procField("/proc/cpuinfo", "model name"),
		size(memory), runtime.GOOS, runtime.GOARCH, runtime.Version(), b.etcdVersion, b.load)
	text += fmt.Sprintf("Scale %g, %d connections, median of %d turns of %v, a pool of %d.",
		b.scale, b.connections, b.repeats, b.round, b.pool)
	if b.serverFlags != "" {
		text += " Server flags: `" + b.serverFlags + "`."
	}
	if b.profiles != "" {
		text += " The profiler was on."
	}
	return text
}
