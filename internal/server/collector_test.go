package server

import "testing"

func TestGarbageGrowsWithTheViewAndNotWithTheCache(t *testing.T) {
	const mib = 1 << 20
	for name, c := range map[string]struct {
		live, scanned uint64
		want          int
	}{
		"before the first collection": {0, 0, 400},
		"a small view, a large cache": {240 * mib, 20 * mib, 20},
		"a large view":                {400 * mib, 400 * mib, 100},
		"a huge cache":                {8192 * mib, 20 * mib, 10},
	} {
		if got := headroomPercent(c.live, c.scanned); got != c.want {
			t.Errorf("%s: got %d%%, want %d%%", name, got, c.want)
		}
	}
}
