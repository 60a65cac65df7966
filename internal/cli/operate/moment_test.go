package operate

import (
	"strings"
	"testing"
	"time"
)

func TestTimesAsPeopleTypeThem(t *testing.T) {
	now := time.Date(2026, 1, 31, 3, 30, 0, 0, time.FixedZone("CET", 3600))
	for text, want := range map[string]string{
		"1h": "01-31 02:30", "1H 30M ago": "01-31 02:00", "-90m": "01-31 02:00", "2d": "01-29 03:30", "1d12h": "01-29 15:30", "now": "01-31 03:30",
		"03:00": "01-31 03:00", "3:00": "01-31 03:00", "22:00:30": "01-30 22:00", "today": "01-31 00:00", " Yesterday ": "01-30 00:00",
		"2026-01-30": "01-30 00:00", "2026-01-30 08:15": "01-30 08:15", "2026-01-30t08:15:00.5z": "01-30 09:15", "2026-01-30T08:15:00-05:00": "01-30 14:15",
		"2026-01-30 08:15:00 CET": "01-30 08:15", "2026-01-30 08:15:00 UTC": "01-30 09:15",
	} {
		since, _, err := ParsePeriod(text, "", now)
		if got := since.In(now.Location()).Format("01-02 15:04"); err != nil || got != want {
			t.Errorf("%q: got %s and %v, want %s", text, got, err, want)
		}
	}
	for _, bad := range []string{"3", " ", "25:00", "2026-02-30", "--1h", "last night", "2026-01-30 08:15:00 PST"} {
		if _, _, err := ParsePeriod(bad, "", now); err == nil || !strings.Contains(err.Error(), "--since") {
			t.Errorf("%q: got %v", bad, err)
		}
	}
	evening := now.Add(20 * time.Hour)
	if since, until, err := ParsePeriod("22:00", "06:00", evening); err != nil || until.Sub(since) != 8*time.Hour {
		t.Errorf("last night, asked at 23:30: got %v to %v and %v", since, until, err)
	}
	if _, _, err := ParsePeriod("1h", "2h", now); err == nil {
		t.Error("a period that ends before it starts was taken")
	}
}
