// Package api serves a registry over HTTP: the REST routes, the watch stream,
// access control, metrics, the OpenAPI document and the dashboard.
package api

import (
	"cmp"
	"context"
	"errors"
	"log"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/labstack/echo/v4"
	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry"
)

// Options configure the API. A zero field means its default.
type Options struct {
	// Authenticate returns what a bearer token may do, or nil for an unknown one.
	// Without it, every caller but a foreign web page is an admin.
	Authenticate func(token string) *Grant
	// Hosts are the DNS names, besides localhost, that a server without tokens
	// answers to. "*" stands for any characters.
	Hosts []string

	Limits          engine.Limits
	MaxRequestBytes int64
	// MaxWriteRate is the writes a second in one namespace; twice as many may come at once.
	MaxWriteRate int
	// MaxConnections bounds the connections of Serve. The limit on open files may lower it.
	MaxConnections int
	// ClientTimeout is how long a client may take to send a request, or to take a reply.
	ClientTimeout time.Duration

	Log zerolog.Logger
	// LostLogLines, if set, is exported as a metric.
	LostLogLines func() int64
}

// WithDefaults returns o with its zero fields filled in.
func (o Options) WithDefaults() Options {
	o.Limits = o.Limits.WithDefaults()
	o.MaxRequestBytes = cmp.Or(o.MaxRequestBytes, 32<<20)
	o.MaxWriteRate = cmp.Or(o.MaxWriteRate, 10000)
	o.MaxConnections = cmp.Or(o.MaxConnections, 100000)
	o.ClientTimeout = cmp.Or(o.ClientTimeout, 30*time.Second)
	return o
}

// Server serves one replica over HTTP.
type Server struct {
	opts     Options
	registry *registry.Registry
	echo     *echo.Echo
	metrics  *metrics

	filter      *admission.Filter
	connections *admission.Connections
	// refusals is sampled, so that an unauthenticated client cannot fill the disk.
	refusals zerolog.Logger

	streams    context.Context
	endStreams context.CancelCauseFunc
}

const shutdownTimeout = 10 * time.Second

var errStopping = errors.New("this replica is shutting down")

// New returns the API of r.
func New(r *registry.Registry, opts Options) *Server {
	opts = opts.WithDefaults()
	s := &Server{
		opts: opts, registry: r, echo: echo.New(), filter: admission.NewFilter(r.Capacity(), opts.MaxWriteRate),
		connections: admission.NewConnections(connectionLimit(opts.MaxConnections)),
		refusals:    opts.Log.Sample(&zerolog.BurstSampler{Burst: 100, Period: time.Second}),
	}
	s.metrics = newMetrics(r, s.connections, opts.LostLogLines)
	s.streams, s.endStreams = context.WithCancelCause(context.Background())
	s.echo.HTTPErrorHandler = s.unrouted
	for _, rt := range s.routes() {
		s.echo.Add(rt.method, rt.path, s.serve(rt))
	}
	get := []string{http.MethodGet, http.MethodHead}
	s.echo.Match(get, "/healthz", func(c echo.Context) error { return c.String(http.StatusOK, "ok\n") })
	s.echo.Match(get, "/readyz", s.ready)
	s.echo.GET("/metrics", s.scrape)
	s.mountPages()
	return s
}

// ServeHTTP lets a program's own server mount the API. That server then sets
// the deadlines, and ends the watches by closing their connections.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) { s.echo.ServeHTTP(w, r) }

// Serve answers on l, with deadlines that bound slow clients, until ctx ends. It
// then ends the watches and waiting lookups, and gives other requests time to finish.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	server := &http.Server{
		Handler:        s.echo,
		ReadTimeout:    s.opts.ClientTimeout,
		WriteTimeout:   s.opts.ClientTimeout + maxWait,
		IdleTimeout:    2 * time.Minute,
		MaxHeaderBytes: 32 << 10,
		ErrorLog:       log.New(httpLog{s.opts.Log.Sample(&zerolog.BurstSampler{Burst: 10, Period: time.Second})}, "", 0),
	}
	trackConnections(server, s.connections)
	if limit := connectionLimit(s.opts.MaxConnections); limit < s.opts.MaxConnections {
		s.opts.Log.Info().Int("connections", limit).Msg("the limit on open files lowers --max-connections")
	}
	server.RegisterOnShutdown(func() { s.endStreams(errStopping) })
	served := make(chan error, 1)
	go func() { served <- server.Serve(l) }()
	var err error
	select {
	case err = <-served:
	case <-ctx.Done():
	}
	s.opts.Log.Info().Msg("shutting down")
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
	defer cancel()
	if server.Shutdown(ctx) != nil {
		return errors.Join(err, server.Close())
	}
	return err
}

// httpLog takes net/http's own complaints, such as failed TLS handshakes.
type httpLog struct{ log zerolog.Logger }

func (h httpLog) Write(line []byte) (int, error) {
	h.log.Warn().Msg(strings.TrimSpace(string(line)))
	return len(line), nil
}

// ready ignores etcd once the replica has loaded. Were it not to, an outage of
// etcd would take every replica out of the load balancer, and their memory with them.
func (s *Server) ready(c echo.Context) error {
	select {
	case <-s.registry.Loaded():
		return c.String(http.StatusOK, "ok\n")
	default:
		return engine.Errorf(engine.CodeUnavailable, "this replica has not read etcd since it started")
	}
}
