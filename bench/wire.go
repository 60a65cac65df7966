package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// errShed marks an answer that is right for an overloaded server, but is not
// the fresh one that was asked for. It counts towards no rate.
var errShed = errors.New("refused or stale")

// secureScheme starts the address of a server that has TLS.
const secureScheme = "https://"

// unverified is for the servers that this program has started itself. Verifying would only slow the first request.
var unverified = &tls.Config{InsecureSkipVerify: true}

// conn is an HTTP/1.1 connection that sends ready-made requests and allocates
// nothing for a reply. net/http's client would cost more than the server does.
type conn struct {
	address string
	socket  net.Conn
	reader  *bufio.Reader
	used    time.Time
	body    []byte
	// deadline, if set, takes the place of waitTimeout.
	deadline time.Time
}

// reply's body is good until the connection's next request.
type reply struct {
	status     int
	stale      bool
	retryAfter time.Duration
	body       []byte
}

// request encodes a request. An empty secret sends no token.
func request(method, path, secret string, body []byte) []byte {
	r := fmt.Appendf(nil, "%s %s HTTP/1.1\r\nHost: 127.0.0.1\r\n", method, path)
	if secret != "" {
		r = fmt.Appendf(r, "Authorization: Bearer %s\r\n", secret)
	}
	if method != http.MethodGet {
		r = fmt.Appendf(r, "Content-Type: application/json\r\nContent-Length: %d\r\n", len(body))
	}
	return slices.Concat(r, []byte("\r\n"), body)
}

// connect returns a connection that dials at its first request.
func (b *bench) connect(address string) *conn {
	c := &conn{address: address}
	b.atEnd(c.close)
	return c
}

// fetch makes one request on a connection of its own, and wants a 200.
func fetch(address string, request []byte) ([]byte, error) {
	c := conn{address: address}
	defer c.close()
	return c.ask(request)
}

func (c *conn) close() {
	if c.socket != nil {
		_ = c.socket.Close()
		c.socket = nil
	}
}

// ask wants a fresh 200, and returns its body.
func (c *conn) ask(request []byte) ([]byte, error) {
	r, err := c.do(request)
	if err != nil {
		return nil, err
	}
	return r.body, r.failure()
}

func (r reply) failure() error {
	switch {
	case r.status == http.StatusServiceUnavailable, r.status == http.StatusTooManyRequests, r.stale:
		return fmt.Errorf("%w: status %d: %.300s", errShed, r.status, r.body)
	case r.status != http.StatusOK:
		return fmt.Errorf("status %d: %.300s", r.status, r.body)
	}
	return nil
}

func (c *conn) do(request []byte) (r reply, err error) {
	err = c.send(request)
	if err == nil {
		r, err = c.receive()
	}
	if err != nil {
		c.close()
	}
	return r, err
}

func (c *conn) send(request []byte) (err error) {
	now := time.Now()
	if now.Sub(c.used) > time.Minute {
		c.close() // Before the server does.
	}
	c.used = now
	if c.socket == nil {
		address, secure := strings.CutPrefix(c.address, secureScheme)
		c.socket, err = net.DialTimeout("tcp", address, waitTimeout)
		if err != nil {
			return err
		}
		if secure {
			c.socket = tls.Client(c.socket, unverified)
		}
		c.reader = bufio.NewReaderSize(c.socket, 8<<10)
	}
	if err := c.socket.SetDeadline(cmp.Or(c.deadline, now.Add(waitTimeout))); err != nil {
		return err
	}
	_, err = c.socket.Write(request)
	return err
}

func (c *conn) receive() (reply, error) {
	r, length, err := c.head()
	if err != nil {
		return r, err
	}
	if length >= 0 {
		c.body = slices.Grow(c.body[:0], length)[:length]
		_, err = io.ReadFull(c.reader, c.body)
	} else {
		body := bytes.NewBuffer(c.body[:0])
		_, err = body.ReadFrom(httputil.NewChunkedReader(c.reader))
		if err == nil {
			_, err = c.reader.Discard(len("\r\n"))
		}
		c.body = body.Bytes()
	}
	r.body = c.body
	return r, err
}

// head reads up to the body. The length of a chunked one is -1.
func (c *conn) head() (r reply, length int, err error) {
	line, err := c.reader.ReadSlice('\n')
	if err != nil {
		return r, 0, err
	}
	if !bytes.HasPrefix(line, []byte("HTTP/1.")) || len(line) < len("HTTP/1.1 200") {
		return r, 0, fmt.Errorf("not a status line: %.80q", line)
	}
	r.status, err = strconv.Atoi(string(line[9:12]))
	for err == nil {
		line, err = c.reader.ReadSlice('\n')
		if len(line) == len("\r\n") {
			break
		}
		name, value, _ := bytes.Cut(line, []byte(":"))
		switch string(name) {
		case "Content-Length":
			length, err = strconv.Atoi(string(bytes.TrimSpace(value)))
		case "Transfer-Encoding":
			length = -1
		case "Retry-After":
			r.retryAfter, err = time.ParseDuration(string(bytes.TrimSpace(value)) + "s")
		case engine.HeaderStale:
			r.stale = true
		}
	}
	return r, length, err
}

// askUntilServed is ask, repeated while the server sheds load.
func (c *conn) askUntilServed(ctx context.Context, request []byte) ([]byte, error) {
	for began := time.Now(); ; {
		body, err := c.ask(request)
		if !errors.Is(err, errShed) || time.Since(began) > waitTimeout || !retry.Sleep(ctx, 100*time.Millisecond) {
			return body, err
		}
	}
}
