package client

import (
	"bufio"
	"bytes"
	"fmt"
	"io"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/engine"
)

// maxEventBytes bounds one event. The largest is a namespace's snapshot.
const maxEventBytes = 256 << 20

// Event is one event of a watch.
type Event struct {
	// Type is engine.EventSnapshot, EventEngine, EventDown or EventBookmark.
	Type string
	// Engines come with a snapshot.
	Engines []engine.Summary
	// Engine comes with an engine or down event.
	Engine engine.Summary
	// Settled comes with a snapshot or a bookmark.
	Settled bool
}

// eventReader parses server-sent events.
type eventReader struct {
	lines *bufio.Scanner
	limit int
	// afterCR is set while the next byte may be the second half of a CRLF.
	afterCR bool
	// searched is how much of the pending line is known to hold no line end.
	searched int
}

func newEventReader(r io.Reader, limit int) *eventReader {
	e := &eventReader{lines: bufio.NewScanner(r), limit: limit}
	e.lines.Buffer(nil, limit)
	e.lines.Split(e.splitLine)
	return e
}

// splitLine takes LF, CRLF and CR, and drops a last line that has no end.
func (e *eventReader) splitLine(data []byte, _ bool) (advance int, line []byte, err error) {
	if e.afterCR && len(data) > 0 {
		e.afterCR = false
		if data[0] == '\n' {
			advance, data = 1, data[1:]
		}
	}
	i := bytes.IndexAny(data[e.searched:], "\r\n")
	if i < 0 {
		e.searched = len(data)
		return advance, nil, nil
	}
	i, e.searched = i+e.searched, 0
	e.afterCR = data[i] == '\r'
	return advance + i + 1, data[:i], nil
}

// next returns the next event of a known type, or io.EOF. An event that the
// stream's end cut short is never returned.
func (e *eventReader) next() (Event, error) {
	var kind string
	var data []byte
	for e.lines.Scan() {
		line := e.lines.Bytes()
		if len(line) == 0 {
			if event, err := decodeEvent(kind, data); event.Type != "" || err != nil {
				return event, err
			}
			kind, data = "", nil
		}
		field, value, _ := bytes.Cut(line, []byte(":"))
		value = bytes.TrimPrefix(value, []byte(" "))
		switch string(field) {
		case "event":
			kind = string(value)
		case "data":
			data = append(append(data, value...), '\n')
			if len(data) > e.limit {
				return Event{}, fmt.Errorf("an event is over %d bytes", e.limit)
			}
		}
	}
	if err := e.lines.Err(); err != nil {
		return Event{}, err
	}
	return Event{}, io.EOF
}

// decodeEvent returns the zero Event for one that is to be skipped.
func decodeEvent(kind string, data []byte) (Event, error) {
	event := Event{Type: kind}
	var err error
	switch {
	case data == nil:
		return Event{}, nil
	case kind == engine.EventSnapshot || kind == engine.EventBookmark:
		var list engine.List
		err = json.Unmarshal(data, &list)
		event.Engines, event.Settled = list.Engines, list.Settled
	case kind == engine.EventEngine || kind == engine.EventDown:
		err = json.Unmarshal(data, &event.Engine)
	default:
		return Event{}, nil
	}
	if err != nil {
		return Event{}, fmt.Errorf("reading a %s event: %w", kind, err)
	}
	return event, nil
}
