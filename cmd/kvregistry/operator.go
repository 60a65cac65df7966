package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/console"
)

// operator is what a command that talks to a registry works with.
type operator struct {
	*client.Client
	*console.Printer
	cmd    *cobra.Command
	args   []string
	format string
}

// operatorCommand adds the connection flags and -o to cmd, and has it call run.
// The flags that cmd already has get scoped variables.
func operatorCommand(cmd *cobra.Command, run func(context.Context, *operator) error, formats ...string) *cobra.Command {
	scopeVariables(cmd)
	conn := addConnectionFlags(cmd)
	format := addOutputFlag(cmd, formats...)
	cmd.ValidArgsFunction = conn.completeEngines
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		c, err := conn.open(nil)
		if err != nil {
			return usageError(cmd, err)
		}
		defer c.Close()
		op := &operator{c, newPrinter(cmd), cmd, args, format.value}
		op.AllNamespaces, err = wantsAllNamespaces(cmd)
		if err != nil {
			return usageError(cmd, err)
		}
		if err := run(cmd.Context(), op); err != nil {
			return err
		}
		return op.Failed()
	}
	return cmd
}

func newPrinter(cmd *cobra.Command) *console.Printer {
	return console.NewPrinter(cmd.InOrStdin(), cmd.OutOrStdout(), cmd.ErrOrStderr())
}

// show writes a read's result in the chosen format, after any caveat about it.
func show[T any](op *operator, v T, f client.Freshness, err error, text func(T)) error {
	// An unsettled registry may be wrong about these refusals too. Other errors carry no freshness.
	if code := engine.CodeOf(err); err == nil || code == engine.CodeNotFound || code == engine.CodeDown || code == engine.CodeIncomplete {
		op.Caveat(f)
	}
	switch {
	case err != nil:
	case op.format == "json":
		op.JSON(v)
	default:
		text(v)
	}
	return err
}

// untilInterrupted ends the context at the first signal. A second one ends the process.
func untilInterrupted(ctx context.Context) (context.Context, context.CancelFunc) {
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // As it is under nohup.
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(ctx, signals...)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}

// enumFlag is a flag with a fixed set of values.
type enumFlag struct {
	value   string
	allowed []string
}

func addEnumFlag(cmd *cobra.Command, name, shorthand, value, usage string, allowed ...string) *enumFlag {
	c := &enumFlag{value, allowed}
	cmd.Flags().VarP(c, name, shorthand, usage+": "+strings.Join(allowed, ", "))
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(allowed, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
	return c
}

func addOutputFlag(cmd *cobra.Command, more ...string) *enumFlag {
	return addEnumFlag(cmd, "output", "o", "text", "the format", append([]string{"text", "json"}, more...)...)
}

func (c *enumFlag) String() string { return c.value }
func (c *enumFlag) Type() string   { return "string" }

func (c *enumFlag) Set(s string) error {
	s = strings.ToLower(strings.TrimSpace(s))
	if !slices.Contains(c.allowed, s) {
		return fmt.Errorf("want one of %s", strings.Join(c.allowed, ", "))
	}
	c.value = s
	return nil
}

// arguments accepts from least to most arguments, and otherwise shows the usage line.
func arguments(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return usageError(cmd, fmt.Errorf("wrong number of arguments: want `kvregistry %s`", cmd.Use))
		}
		return nil
	}
}
