package main

import (
	"fmt"
	"html"
)

// bar is one contender's rate, in the group of its workload.
type bar struct {
	group, label string
	rate, cpu    float64
	ours         bool
}

func (b *bench) plot(group string, ours, theirs *contender) {
	b.bars = append(b.bars, bar{group, "kvregistry", ours.rate(), ours.cpuEach(), true}, bar{group, theirs.name, theirs.rate(), theirs.cpuEach(), false})
}

// chart paints its own background, so it can be read whether or not the page's
// theme is the one that the browser reports.
func chart(bars []bar) []byte {
	const (
		width, margin = 760, 20
		left, longest = 140, 420
		pitch         = 26
	)
	var fastest float64
	for _, b := range bars {
		fastest = max(fastest, b.rate)
	}
	var body []byte
	y, group := 44, ""
	for _, b := range bars {
		if b.group != group {
			group, y = b.group, y+pitch+12
			body = fmt.Appendf(body, `<text x="%d" y="%d" class="head">%s</text>`+"\n", margin, y, html.EscapeString(group))
		}
		y += pitch
		class, length := "theirs", longest*b.rate/fastest
		if b.ours {
			class = "ours"
		}
		body = fmt.Appendf(body, `<text x="%d" y="%d">%s</text><rect x="%d" y="%d" width="%.1f" height="18" rx="2" class="%s"/>`,
			margin, y, html.EscapeString(b.label), left, y-14, length, class)
		body = fmt.Appendf(body, `<text x="%.1f" y="%d">%s/s<tspan dx="8" class="faint">CPU %s</tspan></text>`+"\n", left+length+8, y, count(b.rate), span(b.cpu))
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img">
<title>Fresh lookups a second, beside the baselines</title>
<style>
text { font: 14px system-ui, sans-serif; fill: #1f2328 } .head { font-weight: 600 } .faint { fill: #59636e }
.page { fill: #fff } .ours { fill: #0969da } .theirs { fill: #8c959f }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .faint { fill: #9da7b3 } .page { fill: #0d1117 } .ours { fill: #4493f8 } .theirs { fill: #6e7681 }
}
</style>
<rect width="100%%" height="100%%" rx="6" class="page"/>
<text x="%[3]d" y="30" class="head">Fresh lookups a second</text>
<text x="%[3]d" y="50" class="faint">Longer is better. CPU is the servers' time for one request, etcd's included.</text>
%[4]s</svg>
`, width, y+margin+4, margin, body)
}
