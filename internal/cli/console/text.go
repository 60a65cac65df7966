// Package console writes what the registry says for people at a terminal.
package console

import (
	"strconv"
	"strings"
	"unicode"
)

// Clean spells out control characters and those that reorder text, so that a
// label cannot move the cursor, add a line or disguise its neighbours.
func Clean(s string) string {
	return escapeUnsafe(s, func(r rune) string { return strings.Trim(strconv.QuoteRuneToASCII(r), "'") })
}

func escapeUnsafe(s string, escape func(rune) string) string {
	var b strings.Builder
	for _, r := range s {
		if unicode.IsControl(r) || r > unicode.MaxLatin1 && unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp) {
			b.WriteString(escape(r))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}
