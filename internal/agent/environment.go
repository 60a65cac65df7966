package agent

import (
	"cmp"
	"encoding/json"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/internal/agent/socket"
)

const pluginsVariable = "KVREGISTRY_PLUGINS"

// credentials are the variables that let their holder write to the registry.
var credentials = []string{"KVREGISTRY_TOKEN", "KVREGISTRY_TOKEN_FILE", "KVREGISTRY_CLIENT_CERT", "KVREGISTRY_CLIENT_KEY"}

// preparePlugins turns the plug-ins on, unless the operator has turned them off, or has said where else the ranks come from.
func (c *Config) preparePlugins() error {
	setting := strings.ToLower(strings.TrimSpace(c.engine.Getenv(pluginsVariable)))
	if c.isSidecar() || !slices.Contains([]string{"", "on", "force"}, setting) {
		return nil
	}
	var cause string
	switch {
	case c.mirror != nil:
		cause = "--mirror reads the ranks from the bootstrap server"
	case c.Spec.Workerless:
		cause = "a workerless engine publishes no ranks"
	case len(c.Workers) > 0 || c.AwaitsRanks:
		cause = "the ranks are listed in the file, or register themselves"
	default:
		c.plugins, c.env[pluginsVariable] = true, cmp.Or(setting, "on")
		return nil
	}
	c.env[pluginsVariable] = "off"
	cause = "the plug-in is off, as " + cause
	if setting == "" {
		c.Log.Info(cause)
	} else {
		c.warnings = append(c.warnings, cause)
	}
	return nil
}

// environment is the engine's. Only an engine that may be a client of the registry itself gets the agent's credentials.
func (c *Config) environment(bootID, socketPath string) []string {
	ours := maps.Clone(c.env)
	ours["KVREGISTRY_BOOT_ID"], ours["KVREGISTRY_NAME"], ours[socket.Variable] = bootID, c.Name, socketPath
	if c.plugins && socketPath == "" {
		ours[pluginsVariable] = "off"
	}
	if c.Spec.Endpoint != "" {
		ours["KVREGISTRY_ENDPOINT"] = c.Spec.Endpoint
	}
	if len(c.Spec.Labels) > 0 {
		labels, _ := json.Marshal(c.Spec.Labels) // They are text.
		ours["KVREGISTRY_LABELS"] = string(labels)
	}
	maps.Copy(ours, c.ClientEnv)
	if !c.engine.SelfRegisters && !c.isLiteral() {
		for _, name := range credentials {
			ours[name] = ""
		}
	}
	// An empty value removes an inherited variable.
	env := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		_, replaced := ours[name]
		return replaced
	})
	for name, value := range ours {
		if value != "" {
			env = append(env, name+"="+value)
		}
	}
	return env
}
