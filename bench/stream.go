package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"net/http/httputil"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// stream is an open watch. It ends with the measure.
type stream struct{ lines *bufio.Scanner }

// watch returns once the snapshot has come.
func (b *bench) watch(r *registry) (*stream, error) {
	c := b.connect(r.address)
	if err := c.send(r.get("/watch")); err != nil {
		return nil, err
	}
	reply, _, err := c.head()
	if err != nil {
		return nil, err
	}
	if reply.status != http.StatusOK {
		return nil, fmt.Errorf("a watch got status %d", reply.status)
	}
	s := &stream{bufio.NewScanner(httputil.NewChunkedReader(c.reader))}
	s.lines.Buffer(nil, 64<<20)
	if _, err := s.next(engine.EventSnapshot); err != nil {
		return nil, err
	}
	return s, c.socket.SetDeadline(time.Time{})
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
