package engine

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/google/uuid"
)

// CheckName refuses, as CodeInvalid, what cannot name a namespace or an engine.
func CheckName(field, name string) error {
	ok := name != "" && len(name) <= 128
	for i := 0; ok && i < len(name); i++ {
		c := name[i]
		ok = 'a' <= c|0x20 && c|0x20 <= 'z' || '0' <= c && c <= '9' || i > 0 && (c == '.' || c == '_' || c == '-')
	}
	if !ok {
		return invalid(field, name, "want 1 to 128 letters, digits, '.', '_' or '-', starting with a letter or digit")
	}
	return nil
}

// ParseUUID returns the canonical form of a boot id or lease, given in any
// letter case, with or without dashes.
func ParseUUID(field, s string) (string, error) {
	id, err := uuid.Parse(strings.TrimSpace(s))
	if err != nil {
		return "", invalid(field, s, "want a UUID, such as the output of uuidgen")
	}
	if id == uuid.Nil {
		return "", invalid(field, s, "the nil UUID cannot tell one boot or process from another; generate one")
	}
	return id.String(), nil
}

// ParseRole returns the role that s names, in any letter case.
func ParseRole(field, s string) (Role, error) {
	switch r := Role(strings.ToLower(strings.TrimSpace(s))); r {
	case Prefill, Decode, Both:
		return r, nil
	default:
		return "", invalid(field, s, "want prefill, decode or both")
	}
}

func checkLength(field, s string, most int) error {
	if len(s) > most {
		return invalid(field, s, "%d bytes is over the limit of %d", len(s), most)
	}
	if !utf8.ValidString(s) {
		return invalid(field, s, "want UTF-8 text")
	}
	return nil
}

// checkReason counts characters, so that people get as much room in any script.
func checkReason(s string) error {
	if n := utf8.RuneCountInString(s); n > MaxReason {
		return invalid("reason", s, "%d characters is over the limit of %d", n, MaxReason)
	}
	return checkLength("reason", s, MaxReason*utf8.UTFMax)
}

// checkIdentifier is for text that two engines compare, where an invisible
// character would make equal-looking values differ.
func checkIdentifier(field, s string, most int) error {
	if strings.ContainsFunc(s, unicode.IsControl) {
		return invalid(field, s, "remove the control character")
	}
	return checkLength(field, s, most)
}

// firstError lets a list of checks read as a list. A refusal names one field, so errors.Join will not do.
func firstError(checks ...error) error {
	for _, err := range checks {
		if err != nil {
			return err
		}
	}
	return nil
}
