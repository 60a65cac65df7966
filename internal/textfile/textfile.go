// Package textfile reads text as people's editors and shells save it.
package textfile

import (
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ToUTF8 drops a byte order mark, and converts the UTF-16 that Windows PowerShell writes.
func ToUTF8(text []byte) []byte {
	if len(text) == 0 || text[0] < utf8.RuneSelf {
		return text // Spares a large request's body the copy.
	}
	text, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), text) // Bad UTF-16 becomes U+FFFD, and is no error.
	return text
}
