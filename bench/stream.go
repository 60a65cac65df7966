package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httputil"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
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

// openStream returns a watch's body. It waits out an overloaded server.
func (c *conn) openStream(ctx context.Context, watch []byte) (io.Reader, error) {
	for {
		if err := c.send(watch); err != nil {
			return nil, err
		}
		r, _, err := c.head()
		if err == nil && r.status == http.StatusOK {
			return httputil.NewChunkedReader(c.reader), nil
		}
		c.close()
		if err != nil || r.status != http.StatusTooManyRequests || !retry.Sleep(ctx, time.Second) {
			return nil, errors.Join(err, r.failure())
		}
	}
}
