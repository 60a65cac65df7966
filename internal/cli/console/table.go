package console

import (
	"slices"
	"strings"

	"github.com/mattn/go-runewidth"
)

const (
	gap = 2
	// narrowest is the least width to which a column is cut.
	narrowest = 16
)

type column struct {
	title string
	fit   fit
}

// fit says what may happen to a column in a narrow terminal.
type fit int

const (
	whole    fit = iota // never touched, since people copy it
	cut                 // cut short, but never left out
	optional            // cut short, and then left out, from the right
)

// table writes the rows under their titles, leaving out columns that are empty throughout.
func (p *Printer) table(indent string, columns []column, rows [][]string) {
	titles := make([]string, len(columns))
	widths := make([]int, len(columns))
	for i, c := range columns {
		for _, row := range rows {
			row[i] = Clean(row[i])
			widths[i] = max(widths[i], runewidth.StringWidth(row[i]))
		}
		titles[i] = c.title
		if widths[i] > 0 {
			widths[i] = max(widths[i], len(c.title))
		}
	}
	if p.Width > 0 {
		widths = fitWidths(columns, widths, p.Width-len(indent))
	}
	for _, row := range append([][]string{titles}, rows...) {
		var line strings.Builder
		for i, cell := range row {
			if widths[i] > 0 {
				line.WriteString(runewidth.FillRight(runewidth.Truncate(cell, widths[i], "…"), widths[i]+gap))
			}
		}
		p.Line("%s%s", indent, line.String())
	}
}

// fitWidths returns widths that fit the room if they can. A width of 0 leaves the column out.
func fitWidths(columns []column, natural []int, room int) []int {
	widths := slices.Clone(natural)
	for total(widths) > room {
		widest := -1
		for i, c := range columns {
			if c.fit != whole && widths[i] > narrowest && (widest < 0 || widths[i] > widths[widest]) {
				widest = i
			}
		}
		if widest >= 0 {
			widths[widest]--
			continue
		}
		for i, c := range slices.Backward(columns) {
			if c.fit == optional && natural[i] > 0 {
				natural[i] = 0
				return fitWidths(columns, natural, room)
			}
		}
		break
	}
	return widths
}

func total(widths []int) int {
	sum := -gap
	for _, w := range widths {
		if w > 0 {
			sum += w + gap
		}
	}
	return sum
}
