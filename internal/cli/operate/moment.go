package operate

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var leadingDays = regexp.MustCompile(`^(\d{1,4})d(.*)$`)

// ParsePeriod reads --since and --until, of which an empty one gives the zero time. A clock time
// in --since is the latest before --until, so that 22:00 to 06:00 is last night at any hour of the day.
func ParsePeriod(sinceText, untilText string, now time.Time) (since, until time.Time, err error) {
	end := now
	if untilText != "" {
		until, err = parseMoment(untilText, now, now)
		if err != nil {
			return since, until, fmt.Errorf("--until: %w", err)
		}
		end = until.In(now.Location())
	}
	if sinceText != "" {
		since, err = parseMoment(sinceText, now, end)
		if err != nil {
			return since, until, fmt.Errorf("--since: %w", err)
		}
	}
	if !until.IsZero() && !since.Before(until) {
		return since, until, fmt.Errorf("--since is %s, which is not before --until, %s", since.Format(time.RFC3339), until.Format(time.RFC3339))
	}
	return since, until, nil
}

// parseMoment reads a time as people type it: how long ago (90m, 1h, 2d), the latest such clock time (03:00) up to
// end, a date with or without one, or RFC 3339. A time without a zone is in that of now.
func parseMoment(given string, now, end time.Time) (time.Time, error) {
	text := strings.Join(strings.Fields(strings.ToLower(given)), " ")
	if ago, ok := parseAgo(text); ok {
		return now.Add(-ago), nil
	}
	year, month, day := now.Date()
	switch text {
	case "today":
		return time.Date(year, month, day, 0, 0, 0, 0, now.Location()), nil
	case "yesterday":
		return time.Date(year, month, day-1, 0, 0, 0, 0, now.Location()), nil
	}
	text = strings.ToUpper(text)
	for _, layout := range []string{"15:04", "15:04:05"} {
		clock, err := time.Parse(layout, text)
		if err != nil {
			continue
		}
		t := time.Date(end.Year(), end.Month(), end.Day(), clock.Hour(), clock.Minute(), clock.Second(), 0, now.Location())
		if t.After(end) {
			t = t.AddDate(0, 0, -1)
		}
		return t, nil
	}
	// What `events` prints can be pasted back, as its zone is the reader's own.
	for _, layout := range []string{"", " 15:04", " 15:04:05", " 15:04Z07:00", " 15:04:05Z07:00", " 15:04:05 -07:00", " 15:04:05 -0700",
		" 15:04:05 MST"} {
		t, err := time.ParseInLocation(time.DateOnly+layout, dateThenSpace(text), now.Location())
		// Go would read the name of any other zone as UTC.
		unknownZone := strings.HasSuffix(layout, "MST") && t.Location() != now.Location() && t.Location() != time.UTC
		if err == nil && !unknownZone {
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf("%q is no time: want how long ago (90m, 2d), a clock time (03:00), "+
		"a date (2026-01-31, or 2026-01-31 03:00) or RFC 3339", given)
}

func parseAgo(text string) (ago time.Duration, ok bool) {
	text = strings.ReplaceAll(strings.TrimPrefix(strings.TrimSuffix(text, " ago"), "-"), " ", "")
	if text == "now" {
		return 0, true
	}
	if match := leadingDays.FindStringSubmatch(text); match != nil {
		days, _ := strconv.Atoi(match[1]) // They are digits.
		ago, text = time.Duration(days)*24*time.Hour, "0s"+match[2]
	}
	rest, err := time.ParseDuration(text)
	return ago + rest, err == nil && rest >= 0
}

// dateThenSpace replaces the T of RFC 3339.
func dateThenSpace(text string) string {
	if at := len(time.DateOnly); len(text) > at && text[at] == 'T' {
		return text[:at] + " " + text[at+1:]
	}
	return text
}
