package engine_test

import (
	"testing"

	"github.com/kvregistry/kvregistry/engine"
)

func TestEndedForGoodAndEndpointTaken(t *testing.T) {
	for _, c := range []struct {
		state        engine.State
		reason       string
		ended, taken bool
	}{
		{engine.Down, engine.ReasonStopped, true, false},
		{engine.Down, engine.ReasonCrashed, true, false},
		{engine.Down, engine.ReasonEvicted, true, false},
		{engine.Down, engine.ReasonSuperseded, true, false},
		{engine.Down, engine.ReasonExpired, false, false},
		{engine.Ready, "", false, false},
		{engine.Incomplete, "", false, false},
		{engine.Unready, "", false, false},
		{engine.Unready, engine.ReasonEndpointTaken, false, true},
		// A drain's reason is the operator's own text, which may be any of these words.
		{engine.Draining, engine.ReasonCrashed, false, false},
		{engine.Draining, engine.ReasonEndpointTaken, false, false},
	} {
		s := engine.Summary{State: c.state, Reason: c.reason}
		if s.EndedForGood() != c.ended || s.EndpointTaken() != c.taken {
			t.Errorf("%+v: got ended %v and taken %v", c, s.EndedForGood(), s.EndpointTaken())
		}
	}
}

func TestCanonicalEndpoint(t *testing.T) {
	for given, want := range map[string]string{
		"http://Node-1.Example.:8000/":  "http://node-1.example:8000",
		"HTTP://node":                   "http://node:80",
		"https://node":                  "https://node:443",
		"https://node:80":               "https://node:80",
		"http://node/Pool/a/":           "http://node:80/Pool/a",
		"http://[2001:DB8:0::1]:8000":   "http://[2001:db8::1]:8000",
		"http://[::ffff:192.0.2.1]:800": "http://192.0.2.1:800",
		"not a URL":                     "not a URL",
		"":                              "",
	} {
		if got := engine.CanonicalEndpoint(given); got != want {
			t.Errorf("%q: got %q, want %q", given, got, want)
		}
	}
}
