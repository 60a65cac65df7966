package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

// drainTargets are the flags by which drain and undrain pick engines.
type drainTargets struct {
	host, bootID string
	readLabels   func() (map[string]string, error)
	dryRun       bool
}

func addTargetFlags(cmd *cobra.Command) *drainTargets {
	t := &drainTargets{readLabels: addLabelSelector(cmd)}
	cmd.Flags().StringVar(&t.host, "host", "", "only engines with a worker or an endpoint on this `host`")
	cmd.Flags().StringVar(&t.bootID, "boot-id", "", "with one name, fail unless this `uuid` is the current boot")
	cmd.Flags().BoolVar(&t.dryRun, "dry-run", false, "list the engines, and change nothing")
	return t
}

// find returns every engine, and the chosen ones. Of those chosen by host or
// label, it keeps only the ones for which relevant is true.
func (t *drainTargets) find(ctx context.Context, op *operator, relevant func(engine.Summary) bool) (fleet, chosen []engine.Summary, err error) {
	labels, err := t.readLabels()
	if err != nil {
		return nil, nil, err
	}
	flags := op.cmd.Flags()
	switch byName, bySelector := len(op.args) > 0, t.host != "" || len(labels) > 0; {
	// An unset shell variable must not widen the selection or remove the pin.
	case flags.Changed("host") && t.host == "", flags.Changed("boot-id") && t.bootID == "":
		return nil, nil, usageError(op.cmd, errors.New("--host and --boot-id cannot be empty"))
	case byName == bySelector:
		return nil, nil, usageError(op.cmd, errors.New("give either names, or --host or --label"))
	case t.bootID != "" && len(op.args) != 1:
		return nil, nil, usageError(op.cmd, errors.New("--boot-id needs exactly one name"))
	}
	list, freshness, err := op.List(ctx, client.ListQuery{State: "all"})
	if err != nil {
		return nil, nil, err
	}
	op.Caveat(freshness)
	chosen, err = operate.Selection{Names: op.args, Host: t.host, Labels: labels}.From(list.Engines)
	if err != nil || len(op.args) > 0 {
		return list.Engines, chosen, err
	}
	chosen = slices.DeleteFunc(chosen, func(s engine.Summary) bool { return !relevant(s) })
	if len(chosen) == 0 {
		err = engine.Errorf(engine.CodeNotFound, "no engine in namespace %s has that host and those labels", op.Namespace())
	}
	return list.Engines, chosen, err
}

// apply changes each engine, going on after a failure. It pins the boots that
// were chosen, since a successor may be on another host.
func (t *drainTargets) apply(op *operator, chosen []engine.Summary, change func(name, bootID string) (*engine.Summary, error)) error {
	var result struct {
		Engines []engine.Summary `json:"engines"`
	}
	var failures []error
	for _, s := range chosen {
		now, err := &s, error(nil)
		if !t.dryRun {
			now, err = change(s.Name, cmp.Or(t.bootID, s.BootID))
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", s.Name, err))
			continue
		}
		result.Engines = append(result.Engines, *now)
		if op.format != "json" && t.dryRun {
			op.Line("would %s %s", op.cmd.Name(), s.Name)
		} else if op.format != "json" {
			op.State(now)
		}
	}
	if op.format == "json" {
		op.JSON(result)
	}
	if len(failures) == 0 {
		return nil
	}
	for _, err := range failures[1:] {
		op.Remark("kvregistry: %v", err)
	}
	return failures[0]
}
