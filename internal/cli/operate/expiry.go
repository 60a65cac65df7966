package operate

import (
	"fmt"
	"strings"
	"time"
)

// ParseExpiry reads a time in the future: how long from now (12h, 90d), a date with or without a clock time, or RFC 3339.
func ParseExpiry(given string, now time.Time) (time.Time, error) {
	text := strings.ToLower(strings.TrimSpace(given))
	at, err := parseMoment(text, now, now)
	if span, ok := parseAgo(text); ok && !strings.HasPrefix(text, "-") && !strings.HasSuffix(text, "ago") {
		at = now.Add(span)
	}
	if err != nil || !at.After(now) {
		return time.Time{}, fmt.Errorf("%q is no time in the future: want how long from now (12h, 90d), a date (2030-01-31) or RFC 3339", given)
	}
	return at.Truncate(time.Second), nil
}
