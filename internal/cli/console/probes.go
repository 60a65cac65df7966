package console

import (
	"fmt"

	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

// Probes writes a line for each request, and for each engine that got none.
func (p *Printer) Probes(probes *operate.Probes) {
	for _, r := range probes.Requests {
		route := r.Producer + either(r.Consumer == r.Producer, "", " -> "+r.Consumer)
		if r.Router != "" {
			route = r.Model + " at " + r.Router
		}
		if r.Failure == nil {
			p.Line("%s: works, in %.2f s", route, r.Seconds)
		} else {
			p.paragraph(route+": ", fmt.Sprintf("FAILS after %.2f s: %v", r.Seconds, r.Failure))
		}
	}
	for _, u := range probes.Untried {
		p.paragraph(u.Engine+": ", "not tried, as "+u.Reason)
	}
	if len(probes.Requests) > 1 {
		p.Line("%d of %s failed.", probes.Failed(), count(len(probes.Requests), "request"))
	}
}
