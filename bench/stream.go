package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// stream is an open watch. It ends with the measure.
type stream struct{ lines *bufio.Scanner }

// watch returns once the snapshot has come.
func (b *bench) watch(r *registry) *stream {
	c := b.connect(r.address)
	s := &stream{bufio.NewScanner(must(c.openStream(context.Background(), r.get("/watch"))))}
	s.lines.Buffer(nil, 64<<20)
	must(s.next(engine.EventSnapshot))
	check(c.socket.SetDeadline(time.Time{}))
	return s
}

// next skips to an event of the given name. Its data is good until the next call.
func (s *stream) next(event string) ([]byte, error) {
	for wanted := false; s.lines.Scan(); {
		if name, ok := bytes.CutPrefix(s.lines.Bytes(), []byte("event: ")); ok {
			wanted = string(name) == event
		} else if data, ok := bytes.CutPrefix(s.lines.Bytes(), []byte("data: ")); ok && wanted {
			return data, nil
		}
	}
	return nil, errors.Join(errors.New("the watch ended"), s.lines.Err())
}
