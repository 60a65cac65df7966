package console

import (
	"fmt"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/plan"
)

// Pools writes the pools, and then why each unpaired engine is in none.
func (p *Printer) Pools(pools *plan.Pools) {
	if len(pools.Pools) == 0 {
		p.Remark("No ready engines form a pool.")
	} else {
		members := func(names []string) string { return fmt.Sprintf("%d: %s", len(names), joinFirst(names, 8)) }
		rows := make([][]string, len(pools.Pools))
		for i, pool := range pools.Pools {
			rows[i] = []string{
				pool.ID, pool.Model, pool.Revision, fleet.ShortWeights(pool.Weights),
				string(pool.Connector), members(pool.Prefill), members(pool.Decode),
			}
		}
		p.table("", []column{
			{"POOL", whole}, {"MODEL", cut}, {"REVISION", cut}, {"WEIGHTS", optional},
			{"CONNECTOR", optional}, {"PREFILL", cut}, {"DECODE", cut},
		}, rows)
	}
	for _, pool := range pools.Pools {
		if len(pool.Warnings) > 0 {
			p.Line("")
			p.Line("Pool %s serves, with these doubts:", pool.ID)
			p.reasons("", pool.Warnings)
		}
	}
	// Engines of one spec share their reasons, which are written once.
	var (
		order []plan.Unpaired
		names = map[string][]string{}
	)
	key := func(u plan.Unpaired) string { return fmt.Sprint(u.Against, u.Reasons) }
	for _, u := range pools.Unpaired {
		if names[key(u)] == nil {
			order = append(order, u)
		}
		names[key(u)] = append(names[key(u)], u.Name)
	}
	for _, u := range order {
		p.Line("")
		p.paragraph("", fmt.Sprintf("In no pool: %s%s", joinFirst(names[key(u)], 8), unlessZero(", which cannot pair with %s", u.Against)))
		p.reasons("", u.Reasons)
	}
}

func (p *Printer) reasons(prefix string, reasons []engine.Mismatch) {
	for _, r := range reasons {
		p.paragraph("  - ", prefix+r.Code+": "+r.Detail)
	}
}

// Closest says what a wait has found, and what is lacking.
func Closest(o *operate.Outcome) string {
	counts := func(c operate.Counts) string { return fmt.Sprintf("%d prefill and %d decode", c.Prefill, c.Decode) }
	lacking := either(o.Met, "", ", and "+counts(o.Lacking)+" are lacking")
	if o.Model == "" {
		return "no such engine is ready" + lacking
	}
	return fmt.Sprintf("%s has %s ready together%s", fleet.ModelName(o.Model, o.Revision, o.Weights), counts(o.Ready), lacking)
}

// Cordons writes a table of cordons.
func (p *Printer) Cordons(list *engine.Cordons) {
	if len(list.Cordons) == 0 {
		p.Remark("No host is cordoned.")
		return
	}
	rows := make([][]string, len(list.Cordons))
	for i, c := range list.Cordons {
		rows[i] = []string{c.Host, ago(c.At), c.By, c.Reason}
	}
	p.table("", []column{{"HOST", whole}, {"SINCE", whole}, {"BY", optional}, {"REASON", cut}}, rows)
}
