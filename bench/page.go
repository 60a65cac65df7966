package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const (
	pagePath   = "docs/internals.md"
	tableStart = "<!-- results: written by make bench -->\n"
	tableEnd   = "<!-- end of results -->\n"
)

// publish rewrites the page's table.
func (b *bench) publish() {
	path := filepath.Join(b.root, pagePath)
	before, rest, _ := strings.Cut(string(must(os.ReadFile(path))), tableStart)
	_, after, found := strings.Cut(rest, tableEnd)
	if !found {
		failf("%s needs the line %q, and after it %q", pagePath, tableStart, tableEnd)
	}
	table := "\n" + b.setting() + "\n\n| Measure | kvregistry | Baseline | Ratio |\n|---|---|---|--:|\n"
	for _, r := range b.rows {
		table += fmt.Sprintf("| %s | %s | %s | %s |\n", r.what, r.got, r.baseline, r.ratioText())
	}
	check(os.WriteFile(path, []byte(before+tableStart+table+"\n"+tableEnd+after), 0o644))
}
