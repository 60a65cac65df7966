package console

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/plan"
)

// gridSide is how many workers of each engine the grid of links shows.
const gridSide = 32

// Explanation writes why two engines can or cannot pair.
func (p *Printer) Explanation(e *operate.Explanation) {
	producer, consumer := &e.Producer.Engine, &e.Consumer.Engine
	verdict := "can pair"
	if !e.CanPair {
		verdict = "CANNOT pair"
	} else if e.Plan.Verdict == plan.Doubtful {
		verdict = "may pair"
	}
	p.Line("%s -> %s: %s", producer.Name, consumer.Name, verdict)
	if e.Plan.Verdict == plan.Fails {
		p.reasons("", e.Plan.Reasons)
	}
	p.reasons(either(e.CanPair, "", "a doubt, "), e.Plan.Doubts)
	for _, side := range []*operate.Match{&e.Producer, &e.Consumer} {
		if text := obstacle(side); text != "" {
			p.paragraph("  - ", text)
		}
	}
	if (!producer.Role.Produces() || !consumer.Role.Consumes()) && consumer.Role.Produces() && producer.Role.Consumes() {
		p.paragraph("  ", fmt.Sprintf("The producer comes first: try `kvregistry explain %s %s`.", consumer.Name, producer.Name))
	}
	if producer.Model.Name != consumer.Model.Name && fleet.SameCheckpoint(&producer.Spec, &consumer.Spec) {
		p.paragraph("  ", "They load the same checkpoint. "+fleet.ServedNameAdvice)
	}
	if len(e.Plan.Unchecked) > 0 {
		p.paragraph("  ", "Unchecked, because a side does not give them: "+strings.Join(e.Plan.Unchecked, ", ")+".")
	}
	for _, c := range e.Conflicts {
		p.paragraph("  ", "Conflict: "+c.String()+".")
	}

	p.Line("")
	p.side("Producer", &e.Producer)
	p.side("Consumer", &e.Consumer)
	if len(e.Differences) > 0 {
		rows := make([][]string, len(e.Differences))
		for i, d := range e.Differences {
			rows[i] = []string{d.Field, cmp.Or(d.Producer, "(not given)"), cmp.Or(d.Consumer, "(not given)")}
		}
		p.Line("")
		p.Line("Fields that differ:")
		// Never cut, as two long values may differ only at their ends.
		p.table("  ", []column{{"FIELD", whole}, {"PRODUCER", whole}, {"CONSUMER", whole}}, rows)
	}
	if len(e.Plan.Links) > 0 {
		p.Line("")
		p.links(e)
	}
}

func obstacle(m *operate.Match) string {
	switch s := &m.Engine; {
	case m.EarlierBoot != nil:
		b := m.EarlierBoot
		what := "an address"
		if slices.ContainsFunc(b.EngineIDs, func(id string) bool { return strings.Contains(m.Given, id) }) {
			what = "the engine id"
		} else if strings.Contains(strings.ToLower(m.Given), shortID(b.BootID)) {
			what = "the id"
		}
		return fmt.Sprintf("%s is %s of an earlier boot of %s: %s, %s %s. "+
			"Whoever still uses it holds dead addresses, and must look %s up again.",
			m.Given, what, s.Name, shortID(b.BootID), cmp.Or(b.Reason, "ended"), ago(b.EndedAt), s.Name)
	case !s.Complete():
		return s.Name + " is " + state(s, 32)
	default:
		return ""
	}
}

func (p *Printer) side(title string, m *operate.Match) {
	s, found, routed := &m.Engine, "", ""
	if m.Given != s.Name {
		found = "found by " + m.Given
	}
	if s.State == engine.Draining || s.State == engine.Unready {
		routed = "so routers skip it"
	}
	p.field(title, joinNonEmpty(s.Name, state(s, 2), routed, either(s.Provisional, "its spec is provisional", ""), string(s.Connector),
		layout(s.Parallel), fmt.Sprintf("boot %s started %s", shortID(s.BootID), ago(s.StartedAt)), strings.Join(s.Warnings, ", "), found))
}

// links draws producer workers down and consumer workers across.
func (p *Printer) links(e *operate.Explanation) {
	pl, cl := e.Producer.Engine.Parallel, e.Consumer.Engine.Parallel
	pl.DP, cl.DP = 1, 1
	marks := map[[2]engine.Rank]string{}
	var shown []string
	for _, l := range e.Plan.Links {
		mark, meaning := "T", "T transfer"
		if l.PerRequest {
			mark, meaning = "?", "? one replica, picked per request"
		} else if l.Action == plan.ActionNotify {
			mark, meaning = "n", "n notify only"
		}
		marks[[2]engine.Rank{l.Producer, l.Consumer}] = mark
		if !slices.Contains(shown, meaning) {
			shown = append(shown, meaning)
		}
	}
	p.paragraph("", fmt.Sprintf("Links, producer down and consumer across (%s):", strings.Join(shown, ", ")))

	label := len(rankName(pl, pl.RankAt(pl.Size()-1)))
	cell := len(fmt.Sprint(max(cl.PP, cl.TP)-1)) + 1
	rows, columns := min(pl.Size(), gridSide), min(cl.Size(), gridSide, max((cmp.Or(p.Width, 1<<10)-label-3)/cell, 1))
	row := func(name string, at func(engine.Rank) any) {
		var line strings.Builder
		for i := range columns {
			fmt.Fprintf(&line, "%*v", cell, at(cl.RankAt(i)))
		}
		p.Line("  %-*s %s", label, name, line.String())
	}
	if cl.PP > 1 {
		row(fmt.Sprintf("%*s", label, "pp"), func(r engine.Rank) any { return r.PP })
	}
	row(fmt.Sprintf("%*s", label, "tp"), func(r engine.Rank) any { return r.TP })
	for i := range rows {
		from := pl.RankAt(i)
		row(rankName(pl, from), func(to engine.Rank) any { return cmp.Or(marks[[2]engine.Rank{from, to}], ".") })
	}
	if rows < pl.Size() || columns < cl.Size() {
		p.paragraph("", fmt.Sprintf("That is %d of %d producer workers and %d of %d consumer workers; -o json lists the links.", rows,
			pl.Size(), columns, cl.Size()))
	}
}
