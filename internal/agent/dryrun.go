package agent

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
)

// DryRun prints what a prepared Config would register, and where each value comes from.
// It starts nothing and does not call the registry. Only a sidecar asks the engine, which is then running.
func DryRun(ctx context.Context, c *Config, out io.Writer) error {
	s := newServer(newAgent(nil, c), c)
	defer s.monitor.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if c.isSidecar() {
		s.boot.learned = s.observe(ctx, s.nextRound()).learned
	} else if c.takesWeights(nil) {
		s.agent.weights.read(c.engine)
	}
	d, err := c.draft(s.accounts())
	if err := errors.Join(ctx.Err(), err); err != nil {
		return err
	}
	body := s.wanted()

	// The report goes out in one write, or a line of the log could land inside a row.
	var report bytes.Buffer
	table := tabwriter.NewWriter(&report, 0, 0, 2, ' ', 0)
	row := func(field, value, source string) {
		fmt.Fprintf(table, "%s\t%s\t%s\n", printable(field), printable(value), printable(source))
	}
	row("FIELD", "VALUE", "FROM")
	row("name", c.Name, cmp.Or(c.Sources["name"], c.Sources[""]))
	row("node", strings.Join(c.node.Hosts(), " "), "this machine")
	for _, field := range slices.Sorted(maps.Keys(d.facts)) {
		row(field, d.facts[field].String(), d.facts[field].Source)
	}
	switch {
	case d.mirror != nil && len(body.Workers) == 0:
		row("workers", "not read yet", "the bootstrap server")
	case d.mirror != nil:
		row("workers", strconv.Itoa(len(body.Workers)), "the bootstrap server")
	case len(c.Workers) > 0:
		row("workers", strconv.Itoa(len(c.Workers)), c.Sources[""])
	case len(d.workers) > 0:
		row("workers", strconv.Itoa(len(d.workers)), "the engine's command line")
	}
	if err := table.Flush(); err != nil {
		return err
	}
	for _, note := range c.dryRunNotes(&d, body.Provisional && !s.boot.learned.asked) {
		fmt.Fprintf(&report, "\n%s\n", printable(note))
	}
	_, err = report.WriteTo(out)
	return err
}

func (c *Config) dryRunNotes(d *draft, willAsk bool) (notes []string) {
	for _, name := range slices.Sorted(maps.Keys(c.env)) {
		notes = append(notes, "The engine gets "+name+"="+c.env[name])
	}
	for _, rank := range c.portRanks() {
		notes = append(notes, fmt.Sprintf("A DP rank is registered as %s, at %s.", rank.Name, rank.Spec.Endpoint))
	}
	unknown := slices.DeleteFunc(
		[]string{"role", "connector", "model.name", "model.layers", "model.kv_heads", "kv.dtype", "kv.block_size", "model.weights"},
		func(field string) bool { return d.facts.Text(field) != "" })
	if len(unknown) > 0 {
		notes = append(notes, "Not known: "+strings.Join(unknown, ", ")+".")
	}
	if willAsk {
		notes = append(notes, "The agent asks the engine once it is healthy, which may add to these values and correct them.")
	}
	return notes
}

// printable keeps text from an engine or a file from steering the terminal.
func printable(text string) string {
	if strings.ContainsFunc(text, unicode.IsControl) {
		return strconv.Quote(text)
	}
	return text
}
