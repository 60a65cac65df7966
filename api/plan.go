package api

import (
	"slices"

	"github.com/kvregistry/kvregistry/api/internal/wire"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry"
)

func (s *Server) plan(c *call) error {
	pair, _, err := s.named(c, c.query.name("producer", true), c.query.name("consumer", true))
	if err != nil {
		return err
	}
	for _, e := range pair {
		if known := e.Summary(); known.Role == "" || known.Model.Name == "" {
			return engine.Errorf(engine.CodeIncomplete, "%s is starting, and its role and model are not known yet: wait for it",
				known.Name)
		}
	}
	producer, consumer := pair[0].Summary(), pair[1].Summary()
	return s.reply(c, wire.Plan{Plan: plan.Between(producer, consumer), Fields: fleet.Compare(&producer.Spec, &consumer.Spec)})
}

func (s *Server) pools(c *call) error {
	leaving := c.query.name("without", false)
	engines, freshness, err := s.engines(c)
	if err != nil {
		return err
	}
	var gaps []fleet.Gap
	if leaving != "" {
		gaps = fleet.Gaps(summariesOf(engines), []string{leaving})
		engines = slices.DeleteFunc(engines, func(e registry.Engine) bool { return e.Summary().Name == leaving })
	}
	conflicts := plan.Conflicts(summariesOf(engines))
	return s.reply(c, wire.Pools{Pools: s.registry.Pools(engines), Conflicts: conflicts, Gaps: gaps, Settled: freshness.Settled})
}

func summariesOf(engines []registry.Engine) []*engine.Summary {
	summaries := make([]*engine.Summary, len(engines))
	for i, e := range engines {
		summaries[i] = e.Summary()
	}
	return summaries
}

func (s *Server) transfer(c *call) error {
	var req wire.TransferRequest
	if err := s.decodeBody(c, &req, false); err != nil {
		return err
	}
	if err := engine.CheckName("producer", req.Producer); err != nil {
		return err
	}
	if err := engine.CheckName("consumer", req.Consumer); err != nil {
		return err
	}
	pair, _, err := s.named(c, req.Producer, req.Consumer)
	if err != nil {
		return err
	}
	transfer, err := plan.NewTransfer(pair[0].Summary(), pair[1].Summary(), plan.TransferOptions{
		ProducerDP: req.ProducerDP, ConsumerDP: req.ConsumerDP, CallbackURL: req.CallbackURL,
	})
	if err != nil {
		return err
	}
	return s.reply(c, transfer)
}
