package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/internal/cli/console"
	"github.com/kvregistry/kvregistry/internal/specfile"
)

func registerCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "register [NAME] -f FILE",
		Short: "Register an engine from a file, and hold its lease",
		Long: `Register an engine from a JSON or YAML file, and hold its lease until interrupted.
The file is the body of a registration, and may also have a "name". A boot id and a
lease are made up if it has none. The command line wins over the file, and the file
over the variables.

It keeps trying while the registry is away, and exits with 1 if the boot is
superseded or evicted.`,
		Example: `  kvregistry register prefill-0 -f prefill.yaml
  generate-spec | kvregistry register -f -`,
		Args: arguments(0, 1),
	}
	path := cmd.Flags().StringP("file", "f", "", "the registration's `file`, or - for standard input")
	scopeVariables(cmd)
	name := cmd.Flags().String("name", "", "the engine's `name`")
	bootID := cmd.Flags().String("boot-id", "", "the `uuid` that all processes of this boot share")
	conn, format := addConnectionFlags(cmd), addOutputFlag(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *path == "" {
			return usageError(cmd, errors.New("give the registration with -f FILE"))
		}
		file, err := specfile.Read(*path, cmd.InOrStdin())
		if err != nil {
			return err
		}
		switch {
		case len(args) > 0:
			file.Name = args[0]
		case file.Name == "" || *name != "" && !fromVariable(cmd, "name"):
			file.Name = *name
		}
		if file.Name == "" {
			return usageError(cmd, errors.New(`give the engine's name as an argument, or as "name" in the file`))
		}
		if !fromVariable(cmd, "boot-id") {
			file.BootID = cmp.Or(*bootID, file.BootID)
		} else if !fromVariable(cmd, "name") || *name == file.Name { // An agent's boot id is for the agent's engine.
			file.BootID = cmp.Or(file.BootID, *bootID)
		}
		out := newPrinter(cmd)
		c, err := conn.open(slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil)))
		if err != nil {
			return usageError(cmd, err)
		}
		defer c.Close()
		return holdLease(cmd.Context(), c, file, out, format.value)
	}
	return cmd
}

func holdLease(ctx context.Context, c *client.Client, file *specfile.File, out *console.Printer, format string) error {
	ctx, stop := untilInterrupted(ctx)
	defer stop()
	reg, err := c.RegisterInBackground(file.Name, file.Registration)
	if err != nil {
		return err
	}
	defer reg.Abandon()
	err = reg.Wait(ctx)
	if ctx.Err() != nil {
		return errors.New("interrupted before the registry took the registration")
	} else if err != nil {
		return err
	}
	s := reg.Status().Engine
	if format == "json" {
		out.JSON(s)
	} else {
		out.Registered(&s)
	}

	select {
	case <-reg.Done():
		return reg.Err()
	case <-ctx.Done():
	}
	closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	if err := reg.Close(closing); err != nil {
		return fmt.Errorf("the lease was not released, and will lapse: %w", err)
	}
	return nil
}
