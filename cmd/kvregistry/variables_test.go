package main

import (
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kvregistry/kvregistry/engine"
)

func TestEveryCommandHasExamplesAndEveryFlagAVariable(t *testing.T) {
	var visit func(*cobra.Command)
	visit = func(cmd *cobra.Command) {
		if !strings.Contains(cmd.Example, cmd.CommandPath()) {
			t.Errorf("%s has no example", cmd.CommandPath())
		}
		cmd.Flags().VisitAll(func(f *pflag.Flag) {
			if !strings.Contains(f.Usage, "[$KVREGISTRY_") {
				t.Errorf("%s --%s has no variable", cmd.CommandPath(), f.Name)
			}
		})
		for _, sub := range cmd.Commands() {
			visit(sub)
		}
	}
	visit(rootCommand())
}

func TestVariablesSetFlags(t *testing.T) {
	sh := newShell(t)
	sh.publish("p", engine.Prefill, 1, "192.0.2.1")
	sh.publish("d", engine.Decode, 1, "192.0.2.2")

	filtered := sh.with("KVREGISTRY_OUTPUT=name\r", "KVREGISTRY_LS_ROLE=Decode", "KVREGISTRY_NAMESPACE=")
	filtered.run(0, "ls").printsOnly("d")
	filtered.run(0, "ls", "--role", "prefill").printsOnly("p")
	sh.with("KVREGISTRY_REQUEST_TIMEOUT=soon").run(2, "ls").remarks("KVREGISTRY_REQUEST_TIMEOUT", `"soon"`)
	sh.with("KVREGISTRY_CACHE_ENTRIES=many").run(2, "serve", "--listen", "127.0.0.1:0").remarks("KVREGISTRY_CACHE_ENTRIES", `"many"`)
	if help := sh.with("KVREGISTRY_TOKEN=hunter2").run(0, "ls", "--help"); strings.Contains(help.stdout, "hunter2") {
		t.Error("the help shows the token")
	}
}

func TestAnAgentsVariablesSteerNoOperatorCommand(t *testing.T) {
	sh := newShell(t)
	own := sh.publish("own", engine.Prefill, 1, "192.0.2.1", func(r *engine.Registration) { r.Labels = map[string]string{"zone": "a"} })
	sh.publish("other", engine.Decode, 1, "192.0.2.2")
	sh = sh.with("KVREGISTRY_NAME=own", "KVREGISTRY_BOOT_ID="+own.BootID, "KVREGISTRY_LABEL=zone=a", "KVREGISTRY_HOST=192.0.2.1", "KVREGISTRY_ROLE=prefill")

	sh.run(0, "ls", "-o", "name").printsOnly("other", "own")
	sh.run(2, "drain", "--yes")
	sh.run(2, "evict", "--yes")
	sh.run(0, "evict", "other")
	sh.run(0, "ls", "--state", "ready", "-o", "name").printsOnly("own")
}

func TestAUsageErrorsHintHasALineOfItsOwn(t *testing.T) {
	sh := newShell(t)
	// The first is refused by the registry's rules, and the second by the flag parser.
	for _, mistake := range []string{"--role=prefil", "--rol=prefill"} {
		sh.run(2, "agent", "--dry-run", "--endpoint=http://127.0.0.1:1", mistake, "--", "./start").
			remarks("\nRun `kvregistry agent --help` for examples\n")
	}
}
