package client

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/go-json-experiment/json"
	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func readEvents(r io.Reader, limit int) (events []Event, err error) {
	for reader := newEventReader(r, limit); ; {
		event, err := reader.next()
		if err != nil {
			return events, err
		}
		events = append(events, event)
	}
}

func TestEventStreamFraming(t *testing.T) {
	settled := Event{Type: engine.EventBookmark, Settled: true}
	for name, c := range map[string]struct {
		stream string
		want   []Event
	}{
		"LF":                  {"event: bookmark\ndata: {\"settled\":true}\n\n", []Event{settled}},
		"CRLF":                {"event: bookmark\r\ndata: {\"settled\":true}\r\n\r\n", []Event{settled}},
		"CR":                  {"event: bookmark\rdata: {\"settled\":true}\r\r", []Event{settled}},
		"no spaces":           {"event:bookmark\ndata:{\"settled\":true}\n\n", []Event{settled}},
		"data on two lines":   {"event: bookmark\ndata: {\"settled\":\ndata: true}\n\n", []Event{settled}},
		"comments and fields": {": hello\n\nretry: 1\nid: 7\nevent: bookmark\n:x\ndata: {\"settled\":true}\n\n", []Event{settled}},
		"unknown event":       {"event: novel\ndata: not json\n\nevent: bookmark\ndata: {\"settled\":true,\"novel\":1}\n\n", []Event{settled}},
		"type does not stick": {"event: bookmark\n\ndata: {\"settled\":true}\n\n", nil},
		"cut short":           {"event: bookmark\ndata: {\"settled\":true}\n", nil},
		"snapshot and down": {
			"event: snapshot\ndata: {\"engines\":[{\"name\":\"p\"}]}\n\nevent: down\ndata: {\"name\":\"p\"}\n\n",
			[]Event{{Type: engine.EventSnapshot, Engines: []engine.Summary{{Name: "p"}}}, {Type: engine.EventDown, Engine: engine.Summary{Name: "p"}}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			for _, r := range []io.Reader{strings.NewReader(c.stream), iotest.OneByteReader(strings.NewReader(c.stream))} {
				got, err := readEvents(r, 1<<10)
				if diff := cmp.Diff(c.want, got); diff != "" || !errors.Is(err, io.EOF) {
					t.Errorf("ended with %v (-want +got):\n%s", err, diff)
				}
			}
		})
	}
}

func TestBrokenEventsEndTheStream(t *testing.T) {
	for name, stream := range map[string]string{
		"bad JSON":        "event: engine\ndata: {\n\n",
		"long line":       "data: " + strings.Repeat("x", 2000) + "\n\n",
		"many data lines": strings.Repeat("data: xxxxxxxx\n", 200) + "\n",
	} {
		if events, err := readEvents(strings.NewReader(stream), 1<<10); len(events) > 0 || errors.Is(err, io.EOF) {
			t.Errorf("%s: got %v and %v, want an error", name, events, err)
		}
	}
}

// FuzzEventStream checks that any bytes give the same events however the network
// splits them, that a table takes those events, and that any text survives a trip.
func FuzzEventStream(f *testing.F) {
	f.Add([]byte("event: snapshot\ndata: {\"engines\":[{\"name\":\"p\",\"state\":\"ready\"}],\"settled\":true}\n\n"))
	f.Add([]byte("event: engine\r\ndata: {\"name\":\r\ndata: \"p\"}\r\n\r\nevent: down\rdata: {\"name\":\"p\"}\r\r"))
	f.Add([]byte(": x\nevent: bookmark\ndata: null\n\n"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		const limit = 1 << 24
		whole, wholeErr := readEvents(bytes.NewReader(stream), limit)
		split, splitErr := readEvents(iotest.OneByteReader(bytes.NewReader(stream)), limit)
		if diff := cmp.Diff(whole, split); diff != "" || errors.Is(wholeErr, io.EOF) != errors.Is(splitErr, io.EOF) {
			t.Fatalf("whole ended with %v and split with %v (-whole +split):\n%s", wholeErr, splitErr, diff)
		}
		table := fleet.New()
		for _, e := range whole {
			table.Apply(fleet.Event(e))
		}

		text := strings.ToValidUTF8(string(stream), "?")
		data, err := json.Marshal(engine.Summary{Reason: text})
		testkit.Check(t, err)
		got, _ := readEvents(strings.NewReader("event: down\ndata: "+string(data)+"\n\n"), limit)
		if len(got) != 1 || got[0].Engine.Reason != text {
			t.Fatalf("%q came back as %+v", text, got)
		}
	})
}
