package console

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

// Description writes an engine with its ranks, partners and boots.
func (p *Printer) Description(d *operate.Description) {
	s := &d.Engine
	p.Engine(s)
	for _, c := range d.Conflicts {
		p.field("Conflict", c.String())
	}
	if s.State != engine.Down && s.Role != "" && s.Model.Name != "" {
		p.field("Pairs with", cmp.Or(joinFirst(d.PairsWith, 12), "no ready engine; `kvregistry explain` says why not"))
	}
	if rows := rankRows(d); len(rows) > 0 {
		p.Line("")
		p.Line("Ranks:")
		p.table("  ", []column{{"RANK", whole}, {"STATE", whole}, {"HOST", whole}, {"LEASE LEFT", whole}, {"PORTS", whole},
			{"ENGINE ID", optional}}, rows)
	}

	p.Line("")
	p.Line("Boots, newest first:")
	rows := make([][]string, len(d.Boots))
	revised := slices.ContainsFunc(d.Boots, func(b engine.Boot) bool { return b.Revision != s.Model.Revision })
	for i, b := range d.Boots {
		rows[i] = []string{shortID(b.BootID), ago(b.StartedAt), ago(b.EndedAt), outcome(b), either(revised, b.Revision, ""),
			joinFirst(b.Hosts, 4)}
	}
	p.table("  ", []column{{"BOOT", whole}, {"STARTED", whole}, {"ENDED", optional}, {"OUTCOME", whole}, {"REVISION", optional},
		{"HOSTS", cut}}, rows)
	if d.SplitBoot() {
		p.Line("")
		p.paragraph("", fmt.Sprintf("Boot %s is missing ranks, and it superseded boot %s on %s soon after that one started. "+
			"If both are processes of one engine, give them all one boot id.", shortID(s.BootID), shortID(d.Boots[1].BootID),
			joinFirst(d.Boots[1].Hosts, 4)))
	}
}

func outcome(b engine.Boot) string {
	if b.Reason == engine.ReasonSuperseded {
		return b.Reason + unlessZero(" by %s", shortID(b.SupersededBy))
	}
	if !b.EvictedAt.IsZero() {
		return "expired, and evicted " + ago(b.EvictedAt)
	}
	exit := ""
	if b.ExitCode != nil {
		exit = fmt.Sprintf("exit code %d", *b.ExitCode)
	}
	return cmp.Or(b.Reason, "current") + unlessZero(" (%s)", joinNonEmpty(exit, b.Signal))
}

func rankRows(d *operate.Description) [][]string {
	parallel := d.Engine.Parallel
	byIndex := map[int][]string{}
	for _, r := range d.Ranks {
		left := "?"
		if r.RemainingSeconds != nil {
			left = fmt.Sprintf("%ds", *r.RemainingSeconds)
		}
		byIndex[parallel.Index(r.Rank)] = []string{
			rankName(parallel, r.Rank), either(r.Ready, "ready", "unready"),
			r.Host, fmt.Sprintf("%s of %ds", left, r.TTLSeconds), keyValues(r.Ports), r.EngineID,
		}
	}
	for _, r := range d.Engine.Missing {
		byIndex[parallel.Index(r)] = []string{rankName(parallel, r), "MISSING", "", "", "", ""}
	}
	var rows [][]string
	for _, i := range slices.Sorted(maps.Keys(byIndex)) {
		rows = append(rows, byIndex[i])
	}
	return rows
}
