package llmd

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
)

func publisher(name, bootID, topic string, sockets ...string) feed.Worker {
	e := &engine.Summary{Name: name, BootID: bootID, Spec: engine.Spec{
		Role: engine.Both, Model: engine.Model{Name: "org/m"}, Endpoint: "http://192.0.2.10:8000",
	}}
	for dp, socket := range sockets {
		e.KVEvents = append(e.KVEvents, engine.KVEventSource{DP: dp, Endpoint: "tcp://" + socket, Topic: topic})
	}
	return feed.NewWorker(e)
}

func TestRankIndexLeadsToTheEventsOrTheFeedWarns(t *testing.T) {
	const topic, socket = "kv@x@org/m", "192.0.2.10:5560"
	for _, c := range []struct {
		topic, sockets string
		index          any
		warning        string
	}{
		{topic, socket, 3, ""},
		{"", "", nil, ""},
		{"", socket, 3, `set it in --kv-events-config to "kv@engine@org/m"`},
		{"kv@x@another", socket, 3, "their topic is"},
		{topic, socket + " 192.0.2.10:5561", 3, "one DP rank"},
		{topic, "192.0.2.11:5560", 3, "they are at 192.0.2.11"},
		{topic, "192.0.2.10:5000", nil, "below 5557"},
	} {
		f, path := openLLMD(t, "endpoints.yaml", "")
		f.SocketPort = DefaultSocketPort
		problem := errors.Join(f.sync(t, publisher("a", "1", c.topic, strings.Fields(c.sockets)...))...)
		if (problem == nil) != (c.warning == "") || !strings.Contains(fmt.Sprint(problem), c.warning) {
			t.Errorf("%+v: the problem is %v", c, problem)
		}
		f.sync(t, f.recall(t)...) // These have no spec, as after a restart in an outage.
		if got := entriesOf(t, path)[0]["rankIndex"]; got != c.index {
			t.Errorf("%+v: rankIndex is %v", c, got)
		}
	}
}

func TestABootIsOutOfTheFileForAWhileBeforeItsSuccessorIsIn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, path := openLLMD(t, "endpoints.yaml", "")
		woken := make(chan struct{}, 10)
		f.SocketPort = DefaultSocketPort
		f.Notify(func() { woken <- struct{}{} })
		expect := func(entries int, name, bootID string, others ...feed.Worker) {
			t.Helper()
			w := publisher(name, bootID, "", "192.0.2.10:5557")
			w.Role, w.Pool = engine.Prefill, "pool"
			f.sync(t, append(others, w)...)
			if got := entriesOf(t, path); len(got) != entries {
				t.Fatalf("for boot %s, the file has %v", bootID, got)
			}
		}
		expect(1, "a", "1")
		expect(0, "a", "2")
		time.Sleep(forgetTime / 2)
		expect(0, "a", "2")
		<-woken
		expect(1, "a", "2")

		f.sync(t)
		expect(1, "a", "2") // The end of a drain waits for nothing.

		decoder := worker("d", "http://192.0.2.11:8000")
		decoder.Role, decoder.Pool = engine.Decode, "pool"
		expect(0, "another-name", "3", decoder)
		time.Sleep(forgetTime)
		expect(2, "another-name", "3", decoder)
	})
}
