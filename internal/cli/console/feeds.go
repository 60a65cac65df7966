package console

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// Feeds writes each router, with what it holds and what it lacks.
func (p *Printer) Feeds(namespace string, list *engine.Feeds) {
	if len(list.Feeds) == 0 {
		p.Remark("No feed reports in %s.", p.Where(namespace))
	}
	for i := range list.Feeds {
		if i > 0 {
			p.Line("")
		}
		p.feed(&list.Feeds[i])
	}
}

func (p *Printer) feed(f *engine.Feed) {
	r := &f.Report
	p.Line("%s%s %s", either(p.AllNamespaces, f.Namespace+": ", ""), r.Kind, f.Name)
	p.field("  feed", joinNonEmpty(string(f.State)+unlessZero(" %s", ago(f.LostAt)), "id "+f.ID, unlessZero("on %s", r.Host),
		unlessZero("by %s", f.By), "started "+ago(f.StartedAt)))
	p.field("  selects", joinNonEmpty(unlessZero("role %s", r.Selector.Role), unlessZero("model %s", r.Selector.Model),
		unlessZero("revision %s", r.Selector.Revision), keyValues(r.Selector.Labels)))
	p.field("  watch", either(r.NoWatch, "none, so the feed hears of no restart or drain", ""))
	p.field("  error", r.Error)
	title := either(r.Error == "" && f.State != engine.FeedLost, "  has", "  last had")
	for _, m := range r.Models {
		counts := joinNonEmpty(fmt.Sprintf("%d prefill, %d decode", m.Prefill, m.Decode),
			unlessZero("%d both", m.Both), unlessZero("adding %d", m.Adding))
		p.field(title, cmp.Or(m.Model, "an unknown model")+": "+counts+unlessZero(" (%s)", joinFirst(m.Engines, 8)))
	}
	if len(r.Models) == 0 && r.Error == "" {
		p.field(title, "no worker")
	}
	// Engines of one spec share their reason, which is written once.
	var order []*engine.FeedEngine
	names := map[[2]string][]string{}
	key := func(e *engine.FeedEngine) [2]string { return [2]string{string(e.Status), e.Why()} }
	for i := range r.Engines {
		e := &r.Engines[i]
		if names[key(e)] == nil {
			order = append(order, e)
		}
		names[key(e)] = append(names[key(e)], e.Name)
	}
	for _, e := range order {
		status := strings.Replace(string(e.Status), string(engine.FeedMismatched), "mismatch", 1)
		p.field("  "+status, joinFirst(names[key(e)], 8)+unlessZero(" (%s)", ago(e.Since))+": "+e.Why())
	}
	p.field("  omitted", unlessZero("%d more", r.Omitted))
	for _, problem := range r.Problems {
		p.field("  problem", problem)
	}
}
