package main

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

func TestOnlyRightAnswersCountTowardsARate(t *testing.T) {
	want := boot{engine: 7, life: 2}
	lookup := func(of boot, workers int) string {
		return `{"engine":{"boot_id":"` + of.id() + `"},"workers":[` + strings.Repeat("0", workers*workerBytes) + "]}\n"
	}
	for _, c := range []struct {
		name, header, body string
		status             int
		outcome            string
	}{
		{"the boot", "", lookup(want, 2), 200, "counted"},
		{"a later boot", "", lookup(boot{7, 3}, 2), 200, "counted"},
		{"a stale reply", engine.HeaderStale, lookup(want, 2), 200, "shed"},
		{"an outage", "", "{}", 503, "shed"},
		{"an earlier boot", "", lookup(boot{7, 1}, 2), 200, "failed"},
		{"another engine", "", lookup(boot{8, 2}, 2), 200, "failed"},
		{"too few workers", "", lookup(want, 1), 200, "failed"},
		{"a refusal", "", lookup(want, 2), 401, "failed"},
		{"nothing", "", "", 200, "failed"},
	} {
		t.Run(c.name, func(t *testing.T) {
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				if c.header != "" {
					w.Header().Set(c.header, "1")
				}
				w.WriteHeader(c.status)
				_, _ = w.Write([]byte(c.body))
			}))
			defer server.Close()
			wire := &conn{address: server.Listener.Addr().String()}
			defer wire.close()
			field := &contender{callers: []caller{func() error {
				body, err := wire.ask(request(http.MethodGet, "/", "", nil))
				if err != nil {
					return err
				}
				return want.check(body, 2)
			}}}
			err := field.turn(t.Context(), 10*time.Millisecond)
			failed := err != nil && !errors.Is(err, errShed)
			for outcome, happened := range map[string]bool{"counted": field.answered > 0, "shed": field.shed > 0, "failed": failed} {
				if happened != (outcome == c.outcome) {
					t.Errorf("%s is %v, and it should be %s (error: %v)", outcome, happened, c.outcome, err)
				}
			}
		})
	}
}

func TestAWorkerIs4KiB(t *testing.T) {
	for _, rank := range []engine.Rank{{}, {DP: 511, TP: 15}} {
		if got := len(encode(shape{}.worker(rank))); got > workerBytes || got < workerBytes-3 {
			t.Errorf("worker %v has %d bytes", rank, got)
		}
	}
}

func TestAMissingMetricIsNotZero(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write([]byte("# TYPE calls counter\ncalls{kind=\"a b\"} 2\ncalls{kind=\"c\"} 3e+00\ncalls_total 100\n"))
	}))
	defer server.Close()
	address := server.Listener.Addr().String()
	if got, err := metric(address, "calls"); got != 5 || err != nil {
		t.Errorf("got %v (%v), want 5", got, err)
	}
	if _, err := metric(address, "call"); err == nil {
		t.Error("a metric that is not there was summed")
	}
}
