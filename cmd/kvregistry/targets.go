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
	"github.com/kvregistry/kvregistry/internal/fleet"
)

// drainTargets are the flags by which drain and undrain pick engines.
type drainTargets struct {
	operate.Selection
	bootID     string
	readLabels func() (map[string]string, error)
	dryRun     bool
}

func addTargetFlags(cmd *cobra.Command) *drainTargets {
	t := &drainTargets{readLabels: addLabelSelector(cmd)}
	cmd.Flags().StringVar(&t.Host, "host", "", "only engines on this `host`, by a node's name or any address")
	cmd.Flags().StringVar(&t.Model, "model", "", "only the model of this `name`")
	cmd.Flags().StringVar(&t.Revision, "revision", "", "only this `revision` of a model")
	cmd.Flags().StringVar(&t.bootID, "boot-id", "", "with one name, fail unless this `uuid` is the current boot")
	cmd.Flags().BoolVar(&t.dryRun, "dry-run", false, "list the engines, and change nothing")
	return t
}

// hosts returns the host that the flags empty as a whole, if they do.
func (t *drainTargets) hosts() []string {
	if t.Host == "" || t.Model+t.Revision != "" || len(t.Labels) > 0 {
		return nil
	}
	return []string{engine.CanonicalHost(t.Host)}
}

// find returns every engine, and the chosen ones. Of those that are not chosen
// by name, it keeps only the ones for which relevant is true.
func (t *drainTargets) find(
	ctx context.Context, op *operator, relevant func(engine.Summary) bool,
) (all, chosen []engine.Summary, err error) {
	t.Names = op.args
	t.Labels, err = t.readLabels()
	if err != nil {
		return nil, nil, err
	}
	// An unset shell variable must not widen the selection or remove the pin.
	for _, name := range []string{"host", "model", "revision", "boot-id"} {
		if flag := op.cmd.Flag(name); flag.Changed && flag.Value.String() == "" {
			return nil, nil, usageError(op.cmd, fmt.Errorf("--%s cannot be empty", name))
		}
	}
	switch {
	case len(op.args) > 0 == t.HasSelector():
		return nil, nil, usageError(op.cmd, errors.New("give either names, or some of --host, --label, --model and --revision"))
	case t.bootID != "" && len(op.args) != 1:
		return nil, nil, usageError(op.cmd, errors.New("--boot-id needs exactly one name"))
	}
	list, freshness, err := op.List(ctx, client.ListQuery{State: "all"})
	if err != nil {
		return nil, nil, err
	}
	op.Caveat(freshness)
	chosen, err = t.From(list.Engines)
	if err != nil || len(op.args) > 0 {
		return list.Engines, chosen, err
	}
	chosen = slices.DeleteFunc(chosen, func(s engine.Summary) bool { return !relevant(s) })
	if len(chosen) == 0 {
		err = engine.Errorf(engine.CodeNotFound, "no engine in namespace %s fits those flags", op.Namespace())
	}
	return list.Engines, chosen, err
}

// apply changes each engine, going on after a failure. It pins the boots that
// were chosen, since a successor may be on another host.
func (t *drainTargets) apply(op *operator, chosen []engine.Summary, change func(name, bootID string) (*engine.Summary, error)) error {
	if t.dryRun {
		op.wouldChange(chosen, op.cmd.Name())
		return nil
	}
	var (
		changed  []engine.Summary
		failures []error
	)
	for _, s := range chosen {
		if now, err := change(s.Name, cmp.Or(t.bootID, s.BootID)); err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", s.Name, err))
		} else {
			changed = append(changed, *now)
		}
	}
	op.changed(changed)
	if len(failures) == 0 {
		return nil
	}
	for _, err := range failures[1:] {
		op.Remark("kvregistry: %v", err)
	}
	return failures[0]
}

// changed writes the engines as they are after a change.
func (op *operator) changed(engines []engine.Summary) {
	op.eachEngine(engines, op.State)
}

// wouldChange writes the engines of a dry run.
func (op *operator) wouldChange(engines []engine.Summary, verb string) {
	op.eachEngine(engines, func(s *engine.Summary) { op.Line("would %s %s", verb, op.Name(s.Namespace, s.Name)) })
}

func (op *operator) eachEngine(engines []engine.Summary, line func(*engine.Summary)) {
	if op.format == "json" {
		op.JSON(map[string]any{"engines": engines})
		return
	}
	for i := range engines {
		line(&engines[i])
	}
}

// confirmGaps warns of gaps, and asks on a terminal. Without one, it goes on
// only if the engines were named one by one.
func (op *operator) confirmGaps(gaps []fleet.Gap, yes, named bool, question, refusal string) error {
	op.Gaps(gaps)
	switch {
	case len(gaps) == 0, yes, op.Answers == nil && named:
		return nil
	case op.Answers == nil:
		return errors.New(refusal + ": add --yes to go on")
	case !op.Confirm(question):
		return errors.New(refusal)
	default:
		return nil
	}
}
