// Package textfile reads text as people's editors and shells save it.
package textfile

import (
	"bytes"
	"encoding/binary"
	"slices"
	"unicode/utf16"
)

// ToUTF8 drops a byte order mark, and converts the UTF-16 that Windows PowerShell writes.
// UTF-16 that is cut short stays as it is, for the caller to refuse.
func ToUTF8(text []byte) []byte {
	var order binary.ByteOrder
	switch {
	case bytes.HasPrefix(text, []byte{0xff, 0xfe}):
		order = binary.LittleEndian
	case bytes.HasPrefix(text, []byte{0xfe, 0xff}):
		order = binary.BigEndian
	}
	if order == nil || len(text)%2 != 0 {
		return bytes.TrimPrefix(text, []byte("\ufeff"))
	}
	var units []uint16
	for pair := range slices.Chunk(text[2:], 2) {
		units = append(units, order.Uint16(pair))
	}
	return []byte(string(utf16.Decode(units)))
}
