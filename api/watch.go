package api

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"strconv"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

// bookmarkInterval is inside the promised five seconds.
const bookmarkInterval = 4 * time.Second

func (s *Server) watch(c *call) error {
	o, projection := registry.WatchOptions{Filter: c.query.filter(), Consistency: c.query.consistency()}, c.query.projection()
	if c.query.err != nil {
		return c.query.err
	}
	if c.Request().Method == http.MethodPost {
		o.Subscription = new(engine.Subscription)
		if err := s.decodeBody(c, o.Subscription, false); err != nil {
			return err
		}
		c.body = nil // The stream outlasts the claim on it.
		if err := o.Subscription.Normalize(); err != nil {
			return err
		}
	}
	ctx, done := s.streamContext(c)
	defer done()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	control := http.NewResponseController(c.Response().Writer)
	o.CutOff = func() {
		end(os.ErrDeadlineExceeded)
		_ = control.SetWriteDeadline(time.Now()) // This ends a write that is blocked.
	}
	watcher, freshness, err := s.registry.Watch(c.namespace, o)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	defer watcher.Close()
	header := c.Response().Header()
	header.Set("Content-Type", "text/event-stream")
	header.Set("Cache-Control", "no-store")
	header.Set("Connection", "close")
	header.Set("X-Accel-Buffering", "no") // nginx would hold events back.
	c.Response().WriteHeader(http.StatusOK)

	ticker := time.NewTicker(bookmarkInterval)
	defer ticker.Stop()
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-ticker.C:
			// A token that is withdrawn loses its open streams too.
			if s.opts.Authenticate != nil && s.checkToken(c, Router, "watch") != nil {
				end(nil)
			} else {
				watcher.Bookmark()
			}
		case <-watcher.Ready():
			if err := s.deliver(c, watcher.Take(), projection); err != nil {
				end(err)
			}
			c.ticket.Done() // The snapshot has been sent.
		}
	}
	if errors.Is(context.Cause(ctx), os.ErrDeadlineExceeded) {
		s.metrics.cutOffs.Inc()
		s.refusals.Warn().Str("namespace", c.namespace).Str("client", c.Request().RemoteAddr).Msg("cut off a slow watcher")
	} else {
		s.extendWriteDeadline(c) // The stream's proper end is still to be written.
	}
	return nil
}

func (s *Server) subscribe(c *call) error {
	id, err := engine.ParseUUID("id", c.Param("id"))
	if err != nil {
		return err
	}
	var names engine.Names
	if err := s.decodeBody(c, &names, false); err != nil {
		return err
	}
	if err := names.Check(); err != nil {
		return err
	}
	known, ok := s.registry.Subscribe(c.namespace, id, names.Engines...)
	if !ok {
		return engine.Errorf(engine.CodeNotFound, "this replica has no watch %s with room for these engines: open a new one that names all", id)
	}
	return s.reply(c, engine.Names{Engines: known})
}

// deliver writes server-sent events, and flushes once.
func (s *Server) deliver(c *call, events []*registry.Event, projection registry.Projection) error {
	if len(events) == 0 {
		return nil
	}
	s.extendWriteDeadline(c)
	w := c.Response().Writer
	for _, event := range events {
		// A failed write fails all that follow it, and the flush.
		_, _ = io.WriteString(w, "event: ")
		_, _ = io.WriteString(w, event.Kind)
		_, _ = io.WriteString(w, "\ndata: ")
		switch event.Kind {
		case engine.EventSnapshot:
			s.writeList(c, w, event.Engines, event.Settled, projection)
		case engine.EventBookmark:
			_, _ = io.WriteString(w, `{"settled":`+strconv.FormatBool(event.Settled)+`}`)
		default:
			_, _ = w.Write(event.Encode(projection))
		}
		_, _ = io.WriteString(w, "\n\n")
	}
	if err := http.NewResponseController(w).Flush(); err != nil {
		return err
	}
	s.metrics.watchLag.Observe(time.Since(events[0].At).Seconds())
	return nil
}
