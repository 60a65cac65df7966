package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"

	"github.com/kvregistry/kvregistry/internal/server"
	"github.com/kvregistry/kvregistry/internal/server/join"
)

// bareCommand makes this program the baseline: net/http writing fixed bytes, with the
// server's own pacing of the collector and, unless it is told "unjoined", its joined writes.
const bareCommand = "serve-bare"

func serveBare(args []string) error {
	if len(args) != 3 {
		return errors.New("usage: " + bareCommand + " ADDRESS FILE joined|unjoined")
	}
	body, err := os.ReadFile(args[1])
	if err != nil {
		return err
	}
	l, err := net.Listen("tcp", args[0])
	if err != nil {
		return err
	}
	if args[2] == "joined" {
		l = join.Listener{TCPListener: l.(*net.TCPListener)}
	}
	server.PaceCollector()
	type connKey struct{}
	kind, length := []string{"application/json"}, []string{strconv.Itoa(len(body))}
	return (&http.Server{
		ConnContext: func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			join.Next(r.Context().Value(connKey{}).(net.Conn), len(body))
			header := w.Header()
			header["Content-Type"], header["Content-Length"] = kind, length
			_, _ = w.Write(body)
		}),
	}).Serve(l)
}

// joinedWrites races the baseline against itself, to show whether joining pays at every size.
func joinedWrites(ctx context.Context, b *bench) {
	for _, bytes := range []int{1 << 10, 5 << 10, 33 << 10, 257 << 10} {
		body := make([]byte, bytes)
		with, without := b.bareContender(ctx, body, "joined"), b.bareContender(ctx, body, "unjoined")
		without.name = "not joined"
		b.race(ctx, with, without)
		b.compare("Bare net/http with joined writes, "+size(float64(bytes)), with, without, nil)
	}
}

func (b *bench) bareContender(ctx context.Context, body []byte, writes string) *contender {
	port := b.freePort()
	file := filepath.Join(b.scratch, fmt.Sprint("bare-", port.Number))
	check(os.WriteFile(file, body, 0o600))
	p := b.start(ctx, port, answers(port.Addr, "/"), must(os.Executable()), bareCommand, port.Addr, file, writes)
	get := request(http.MethodGet, namespacePath+"/engines/"+boot{}.name()+"/workers", b.secret, nil)
	return &contender{name: "bare net/http", callers: b.repeaters(p.address, get, body), servers: []pid{p.pid}}
}
