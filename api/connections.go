package api

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"syscall"

	"github.com/kvregistry/kvregistry/internal/admission"
)

// reservedFiles are left to etcd, the log and reloaded files, however many clients come.
const reservedFiles = 128

// connectionLimit lowers a limit to what the process can open.
func connectionLimit(wanted int) int {
	var files syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) != nil {
		return wanted
	}
	return int(min(uint64(wanted), files.Cur-min(reservedFiles, files.Cur/2)))
}

type connectionKey struct{}

// connectionOf returns nil unless Serve accepted the request's connection.
func connectionOf(r *http.Request) *admission.Connection {
	c, _ := r.Context().Value(connectionKey{}).(*admission.Connection)
	return c
}

// trackConnections tells admission what each of a server's connections is doing.
func trackConnections(server *http.Server, all *admission.Connections) {
	var open sync.Map
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		socket := conn
		if secure, ok := conn.(*tls.Conn); ok {
			socket = secure.NetConn() // Closing TLS itself waits for the client to read.
		}
		c := all.Open(func() { _ = socket.Close() })
		open.Store(conn, c)
		return context.WithValue(ctx, connectionKey{}, c)
	}
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		stored, _ := open.Load(conn)
		switch c := stored.(*admission.Connection); state {
		case http.StateActive:
			c.Reading()
		case http.StateIdle:
			c.Idle()
		case http.StateClosed, http.StateHijacked:
			c.Closed()
			open.Delete(conn)
		}
	}
}
