// Package sockettest plays a plug-in's process on an agent's socket.
package sockettest

import (
	"context"
	"io"
	"net"
	"net/http"
	"sync"
	"testing"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/internal/agent/socket"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// Dial returns a client that sends every request to the socket, whatever the URL's host.
func Dial(path string) *http.Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	}
	return &http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
}

// Open starts a stream of reports, which count until it is closed.
func Open(path string) io.WriteCloser {
	body, stream := io.Pipe()
	go func() {
		resp, err := Dial(path).Post("http://agent/report", "application/json", body)
		if err == nil {
			resp.Body.Close()
		}
		body.CloseWithError(err)
	}()
	return stream
}

// Report reports as one process does, until end or the test's end. update replaces the report.
func Report(t testing.TB, path string, first socket.Report) (update func(socket.Report), end func()) {
	t.Helper()
	stream := Open(path)
	update = func(r socket.Report) { testkit.Check(t, json.MarshalWrite(stream, r)) }
	end = sync.OnceFunc(func() { stream.Close() })
	t.Cleanup(end)
	update(first)
	return update, end
}
