package main

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
)

const (
	pagePath  = "docs/performance.md"
	chartPath = "docs/images/performance.svg"
)

// publish rewrites the generated parts of the page, and its chart.
func (b *bench) publish() {
	path := filepath.Join(b.root, pagePath)
	page := splice(string(must(os.ReadFile(path))), "workloads", b.table(true))
	page = splice(page, "results", b.setting()+"\n\n"+b.table(false))
	check(os.WriteFile(path, []byte(splice(page, "sizing", b.sizing())), 0o644))
	path = filepath.Join(b.root, chartPath)
	check(os.MkdirAll(filepath.Dir(path), 0o755))
	check(os.WriteFile(path, chart(b.bars), 0o644))
}

// splice replaces what stands between a part's two markers.
func splice(page, part, text string) string {
	opening, closing := "<!-- "+part+": written by make bench -->\n", "<!-- end of "+part+" -->\n"
	before, rest, _ := strings.Cut(page, opening)
	_, after, found := strings.Cut(rest, closing)
	if !found {
		failf("%s needs the line %q, and after it %q", pagePath, opening, closing)
	}
	return before + opening + "\n" + text + "\n" + closing + after
}

func (b *bench) table(headline bool) string {
	var out strings.Builder
	out.WriteString("| Measure | kvregistry | Baseline | Ratio | Goal |\n|---|---|---|--:|---|\n")
	for _, r := range b.rows {
		if r.headline != headline {
			continue
		}
		var verdict string
		if r.goal.text != "" {
			verdict = r.goal.text + ": **" + r.goal.verdict() + "**"
		}
		fmt.Fprintf(&out, "| %s | %s | %s | %s | %s |\n", r.what, r.got, r.baseline, r.ratioText(), verdict)
	}
	return out.String()
}

// sizing multiplies each fleet's figures up to a million workers.
func (b *bench) sizing() string {
	const workers = 1e6
	if b.small == nil || b.big == nil {
		return "A fleet of the last run was never ready, so there is nothing to multiply.\n"
	}
	out := "| For a million workers | A lease an engine | A lease a worker |\n|---|--:|--:|\n"
	add := func(what string, figure func(f *fleet, times float64) string) {
		out += fmt.Sprintf("| %s | %s | %s |\n", what, figure(b.big, workers/b.big.workers()), figure(b.small, workers/b.small.workers()))
	}
	add("Multiplied up from the fleet of", func(f *fleet, _ float64) string { return count(f.workers()) })
	add("etcd clusters, if none is larger than that", func(_ *fleet, times float64) string { return count(math.Ceil(times)) })
	add("Renewals a second", func(f *fleet, times float64) string { return count(times * f.renewalRate) })
	add("Cores for them, in all replicas", func(f *fleet, times float64) string { return digits(times * f.renewalRate * f.renewalCPU) })
	add("Cores for them, in all etcd leaders", func(f *fleet, times float64) string { return digits(times * f.renewalRate * f.etcdCPU) })
	add("etcd databases, one member of each cluster", func(f *fleet, times float64) string { return size(times * f.etcdSize) })
	add("RSS without the cache, one replica of each cluster", func(f *fleet, times float64) string { return size(times * (f.steady - f.cache)) })
	add("RSS for a connection a lease, in all replicas", func(f *fleet, _ float64) string {
		if f.leasePerWorker {
			return size(workers * b.small.eachConnection)
		}
		return size(workers / engineWorkers * b.small.eachConnection)
	})
	return out
}
