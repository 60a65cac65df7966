package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/google/renameio/v2"
	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/engine"
)

// namedNamespace is the namespace on the command line, if any. A variable
// does not count, as it would narrow a backup without anyone noticing.
func namedNamespace(cmd *cobra.Command) string {
	if fromVariable(cmd, "namespace") {
		return ""
	}
	return cmd.Flags().Lookup("namespace").Value.String()
}

func exportCommand() *cobra.Command {
	cmd := operatorCommand(&cobra.Command{
		Use:   "export [FILE]",
		Short: "Save drains, cordons, evictions and history",
		Long: `Save what running workers cannot tell a registry again: drains, cordons, evictions and
history. It covers every namespace of an admin token, or the one given with --namespace.
FILE is replaced only by a whole export, and not if the registry has lost what FILE has.
Without it, the export goes to standard output.`,
		Example: `  kvregistry export backup.json`,
		Args:    arguments(0, 1),
	}, func(ctx context.Context, op *operator) error {
		x, freshness, err := op.Export(ctx, namedNamespace(op.cmd))
		if err != nil {
			return err
		}
		op.Caveat(freshness)
		data, err := json.Marshal(x, json.Deterministic(true), jsontext.Multiline(true), jsontext.WithIndent("  "),
			jsontext.PreserveRawStrings(true))
		if err != nil {
			return err
		}
		data = append(data, '\n')
		switch {
		case len(op.args) > 0 && op.args[0] != "-":
			if err := checkReplaceable(ctx, op.Client, op.args[0], x, freshness); err != nil {
				return err
			}
			err = replaceFile(op.args[0], data)
		case op.Width > 0: // A terminal gets its control characters escaped.
			op.JSON(x)
		default:
			_, err = op.cmd.OutOrStdout().Write(data)
		}
		if err != nil {
			return fmt.Errorf("writing the export: %w", err)
		}
		op.Remark("exported engines: %d, cordons: %d", len(x.Engines), len(x.Cordons))
		return nil
	})
	cmd.ValidArgsFunction = nil // The shell completes files.
	return cmd
}

// replaceFile writes a regular file by rename, and anything else, such as a pipe or a link, in place.
func replaceFile(path string, data []byte) error {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return os.WriteFile(path, data, 0o600)
	}
	return renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(filepath.Dir(path)))
}

func importCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import FILE",
		Short: "Restore what export saved",
		Long: `Add the drains, cordons, evictions and history of an export to a running registry: those
of every namespace in it, or of the one given with --namespace. FILE may be - for standard input.

The whole file is checked before anything is written, and importing it twice changes nothing
more. No running engine is ended or replaced, and no engine that has ended comes back.`,
		Example: `  kvregistry import backup.json --dry-run
  kvregistry export --server http://old:7600 | kvregistry import - --server http://new:7600`,
		Args: arguments(1, 1),
	}
	dryRun := cmd.Flags().Bool("dry-run", false, "check the file against the registry, and change nothing")
	operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		x, err := readExport(op.args[0], op.cmd.InOrStdin())
		if err != nil {
			return err
		}
		if only := namedNamespace(op.cmd); only != "" {
			x.Cordons = slices.DeleteFunc(x.Cordons, func(c engine.ExportedCordon) bool { return c.Namespace != only })
			x.Engines = slices.DeleteFunc(x.Engines, func(e engine.ExportedEngine) bool { return e.Namespace != only })
			if len(x.Cordons)+len(x.Engines) == 0 {
				return fmt.Errorf("the export has nothing of namespace %s: leave --namespace out to import all of it", only)
			}
		}
		result, err := op.Import(ctx, x, *dryRun)
		if err != nil {
			return err
		}
		if op.format == "json" {
			op.JSON(result)
			return nil
		}
		for _, note := range result.Notes {
			op.Remark("warning: %s", note)
		}
		verb := map[bool]string{false: "changed", true: "would change"}[*dryRun]
		op.Line("%s %d of %d engines and cordons", verb, result.Changed, result.Changed+result.Unchanged)
		return nil
	})
	cmd.ValidArgsFunction = nil // The shell completes files.
	return cmd
}
