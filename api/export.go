package api

import (
	"bytes"
	"io"
	"net/http"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

// export encodes a few engines at a time, as the whole can be far larger than any other reply.
func (s *Server) export(c *call) error {
	consistency := c.query.consistency()
	include, err := c.selectedNamespaces()
	if err != nil {
		return err
	}
	cordons, engines, freshness, err := s.registry.Export(include, consistency)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	start, err := encode(engine.Export{
		Format: engine.ExportFormat, ExportedAt: time.Now().UTC().Truncate(time.Second), Epoch: s.registry.Epoch(), Cordons: cordons,
	})
	if err != nil {
		return err
	}
	w := c.Response()
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(http.StatusOK)
	_, _ = w.Write(bytes.TrimSuffix(start, []byte("]}"))) // The engines are the last field.
	s.writeEach(c, w, engines, func(e registry.Engine) []byte {
		encoded, _ := encode(s.registry.Exported(e)) // It was decoded from JSON.
		return encoded
	}, func(registry.Engine) bool { return true })
	_, _ = io.WriteString(w, "]}\n")
	return nil
}

func (s *Server) importExport(c *call) error {
	dryRun := c.query.flag("dry_run")
	if c.query.err != nil {
		return c.query.err
	}
	x, err := engine.ParseExport(c.body, s.opts.Limits)
	for i := 0; err == nil && i < len(x.Cordons); i++ {
		err = c.checkCovers(x.Cordons[i].Namespace)
	}
	for i := 0; err == nil && i < len(x.Engines); i++ {
		err = c.checkCovers(x.Engines[i].Namespace)
	}
	if err != nil {
		return err
	}
	result, err := s.registry.Import(c.ctx, x, dryRun)
	if !dryRun {
		s.audit(c, err).Int("changed", result.Changed).Int("unchanged", result.Unchanged).Msg("import")
	}
	if err != nil {
		return err
	}
	return s.reply(c, result)
}
