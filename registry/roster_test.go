package registry

import (
	"fmt"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

func TestALostReplicaStaysInTheRosterUntilItIsReplacedOrADayHasPassed(t *testing.T) {
	now := time.Now()
	a, b, c := store.Replica{ID: 1, Name: "a"}, store.Replica{ID: 2, Name: "b"}, store.Replica{ID: 3, Name: "c"}
	lost := func(r store.Replica, ago time.Duration) store.Replica {
		r.LostAt = now.Add(-ago)
		return r
	}
	secondB := store.Replica{ID: 4, Name: "b"}
	for name, tc := range map[string]struct {
		roster, present []store.Replica
		want            string
	}{
		"one dies":                   {[]store.Replica{a, b}, []store.Replica{a}, "1 2lost "},
		"it comes back":              {[]store.Replica{a, lost(b, time.Hour)}, []store.Replica{a, b}, "1 2 "},
		"a day has passed":           {[]store.Replica{a, lost(b, 25*time.Hour)}, []store.Replica{a}, "1 "},
		"a new one replaces one":     {[]store.Replica{lost(b, 0), lost(c, 0)}, []store.Replica{a}, "3lost 1 "},
		"a restart replaces its own": {[]store.Replica{lost(c, 0), lost(b, 0)}, []store.Replica{secondB}, "3lost 4 "},
		"its key outlasted it":       {[]store.Replica{a, b, secondB}, []store.Replica{a, secondB}, "1 4 "},
	} {
		present, got := map[lease.ID]store.Presence{}, ""
		for _, r := range tc.present {
			present[r.ID] = store.Presence{}
		}
		for _, r := range rollCall(tc.roster, present, tc.present[0], now) {
			got += fmt.Sprint(int64(r.ID), map[bool]string{false: "lost"}[r.LostAt.IsZero()], " ")
		}
		if got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}
