package main

import (
	"bufio"
	"bytes"
	"errors"
	"net/http"
	"net/http/httputil"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// stream is an open watch. It ends with the measure.
type stream struct{ lines *bufio.Scanner }

// watch returns once the snapshot has come.
func (b *bench) watch(r *registry) *stream {
	c := b.connect(r.address)
	check(c.send(r.get("/watch")))
	reply, _, err := c.head()
	check(err)
	if reply.status != http.StatusOK {
		failf("a watch got status %d", reply.status)
	}
	s := &stream{bufio.NewScanner(httputil.NewChunkedReader(c.reader))}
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
