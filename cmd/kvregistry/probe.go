package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
	"github.com/kvregistry/kvregistry/internal/feed/workerapi"
	"github.com/kvregistry/kvregistry/internal/probe"
	"github.com/kvregistry/kvregistry/plan"
)

func probeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "probe PRODUCER CONSUMER | --all | --router URL",
		Short: "Send a tiny real request, and say which leg fails",
		Long: `Send one tiny request through two engines, with the legs that a router would send, and say
which leg failed and how. The prompt is new each time, so KV really moves. This command dials
the engines itself, so run it where a router could run.

--all tries each ready engine with a partner of its pool. --router sends the request as a
user would, for each model that the router lists, and needs no registry.

The exit status is 0 if every request worked, 1 if one failed, and 2 if none could be sent.`,
		Example: `  kvregistry probe prefill-0 decode-0
  kvregistry probe --all --model qwen3-8b
  kvregistry probe --router http://127.0.0.1:30000`,
	}
	var (
		prober probe.Prober
		filter client.Filter
	)
	flags := cmd.Flags()
	all := flags.Bool("all", false, "try each ready engine")
	router := flags.String("router", "", "try the router at this `URL`")
	flags.StringVar(&filter.Model, "model", "", "with --all or --router, only the model of this `name`")
	flags.StringVar(&prober.APIKey, "api-key", "", "the `key` that the engines, or the router, ask of a request")
	flags.DurationVar(&prober.Timeout, "timeout", 30*time.Second, "how long one request may take")

	return operatorCommand(cmd, func(ctx context.Context, op *operator) (err error) {
		if prober.Timeout <= 0 {
			return usageError(cmd, fmt.Errorf("--timeout is %v: want more than 0", prober.Timeout))
		}
		ctx, stop := untilInterrupted(ctx)
		defer stop()
		var probes *operate.Probes
		freshness := client.Freshness{Settled: true}
		switch {
		case len(op.args) == 2 && !*all && *router == "":
			probes, freshness, err = probePair(ctx, op, prober)
		case len(op.args) == 0 && *all && *router == "":
			probes, freshness, err = operate.ProbeAll(ctx, op.Client, prober, filter)
		case len(op.args) == 0 && !*all && *router != "":
			url, urlErr := workerapi.CleanURL(*router)
			if urlErr != nil {
				return usageError(cmd, urlErr)
			}
			probes, err = operate.ProbeRouter(ctx, prober, url, filter.Model)
		default:
			return usageError(cmd, errors.New("want two engines, or --all, or --router"))
		}
		switch err := show(op, probes, freshness, err, op.Probes); {
		case err != nil:
			return exitWith(2, err)
		case len(probes.Requests) == 0:
			return exitWith(2, fmt.Errorf("namespace %s has no ready engine that can be tried", op.Namespace()))
		case probes.Failed() > 0:
			return exitWith(1, nil)
		default:
			return nil
		}
	})
}

// probePair sends nothing through two engines that cannot pair, since a mismatch can end a stock decoder.
func probePair(ctx context.Context, op *operator, prober probe.Prober) (*operate.Probes, client.Freshness, error) {
	e, freshness, err := operate.Explain(ctx, op.Client, op.args[0], op.args[1])
	if err != nil {
		return nil, freshness, err
	}
	why := fmt.Sprintf("`kvregistry explain %s %s` says why", e.Producer.Engine.Name, e.Consumer.Engine.Name)
	if !e.CanPair {
		return nil, freshness, errors.New("no request was sent, as the two cannot pair: " + why)
	}
	if e.Plan.Verdict == plan.Doubtful {
		op.Remark("warning: the pair is doubtful: %s", why)
	}
	return operate.ProbePair(ctx, prober, e), freshness, nil
}
