package console

import (
	"fmt"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// findingsOfAKind is how many findings of one code and severity are written, unless all are asked for.
const findingsOfAKind = 10

// Findings writes them by code, the gravest first, and each piece of advice once.
func (p *Printer) Findings(namespace string, found *engine.Findings, all bool) {
	var titles []string
	byTitle := map[string][]engine.Finding{}
	for _, f := range found.Findings {
		title := strings.ToUpper(string(f.Severity)) + " " + f.Code
		if byTitle[title] == nil {
			titles = append(titles, title)
		}
		byTitle[title] = append(byTitle[title], f)
	}
	for _, title := range titles {
		p.Line("%s", title)
		p.findingsOfOneKind(byTitle[title], all)
		p.Line("")
	}
	if !Endangered(found) {
		p.Line("Nothing stops or endangers serving in %s.", p.Where(namespace))
	}
	if n := len(found.Restarts); n > 0 {
		scope := either(p.AllNamespaces, "-A", "-n "+namespace)
		p.paragraph("", count(n, "engine")+" restarted in the last hour: see `kvregistry events --since 1h "+scope+"`.")
	}
}

func (p *Printer) findingsOfOneKind(findings []engine.Finding, all bool) {
	shown := findings
	if !all {
		shown = findings[:min(len(findings), findingsOfAKind)]
	}
	for i, f := range shown {
		since := ""
		if !f.Since.IsZero() {
			since = fmt.Sprintf(" (%s, %s)", clockTime(f.Since), ago(f.Since))
		}
		p.paragraph("  - ", either(p.AllNamespaces && f.Namespace != "", f.Namespace+": ", "")+f.Detail+since)
		if i == len(shown)-1 && len(shown) < len(findings) {
			p.Line("  - and %d more, which --all lists", len(findings)-len(shown))
		}
		if i == len(shown)-1 || shown[i+1].Advice != f.Advice {
			p.paragraph("  ", f.Advice)
		}
	}
}

// Endangered reports whether anything stops or endangers serving.
func Endangered(found *engine.Findings) bool {
	return len(found.Findings) > 0 && found.Findings[0].Severity != engine.SeverityInfo
}

// Marks returns the code of each engine's gravest finding, leaving out those that are only worth knowing.
func Marks(found *engine.Findings) func(*engine.Summary) string {
	marks := map[[2]string]string{}
	for _, f := range found.Findings {
		for _, name := range f.Engines {
			if key := [2]string{f.Namespace, name}; f.Severity != engine.SeverityInfo && marks[key] == "" {
				marks[key] = f.Code
			}
		}
	}
	return func(s *engine.Summary) string { return marks[[2]string{s.Namespace, s.Name}] }
}
