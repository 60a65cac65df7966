package main

import (
	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

// addSelectorFlags adds --role, --model, --revision and --label, and returns their reader.
func addSelectorFlags(cmd *cobra.Command) func() (client.Filter, error) {
	role := addEnumFlag(cmd, "role", "", "", "only engines that can take this role",
		string(engine.Prefill), string(engine.Decode), string(engine.Both))
	model := cmd.Flags().String("model", "", "only the model of this `name`")
	revision := cmd.Flags().String("revision", "", "only this `revision` of a model")
	readLabels := addLabelSelector(cmd)
	return func() (client.Filter, error) {
		labels, err := readLabels()
		return client.Filter{Role: engine.Role(role.value), Model: *model, Revision: *revision, Labels: labels}, err
	}
}

func addLabelSelector(cmd *cobra.Command) func() (map[string]string, error) {
	flags := cmd.Flags().StringArrayP("label", "l", nil, "only engines with this `key=value`; repeat it to require several")
	return func() (map[string]string, error) {
		labels, err := operate.ParseLabels(*flags)
		if err != nil {
			return nil, usageError(cmd, err)
		}
		return labels, nil
	}
}
