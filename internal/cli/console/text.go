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
	var b strings.Builder
	for _, r := range s {
		if isUnsafe(r) {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}

func isUnsafe(r rune) bool {
	return unicode.IsControl(r) || r > unicode.MaxLatin1 && unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}
