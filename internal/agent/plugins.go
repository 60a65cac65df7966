package agent

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	pluginsVariable = "KVREGISTRY_PLUGINS"
	// pluginRetry is longer than a plug-in pauses between two attempts to register.
	pluginRetry = 4 * time.Second
	// maxMissedSwitches is how many switches of role may fall between two of the agent's looks.
	maxMissedSwitches = 64
)

// registrar says who registers the spec and the ranks of an engine that may have a plug-in.
type registrar int

const (
	byAgent registrar = iota
	undecided
	byPlugins
)

// preparePlugins asks for the plug-ins, unless a given spec or an early registration of ours would contradict theirs.
func (c *Config) preparePlugins() error {
	given := c.givesMoreThanLabels() || c.Mirror != "" || len(c.Workers) > 0 || c.AwaitsRanks
	if c.isSidecar() || given || !c.canAsk() && c.NodeRank == 0 && !c.selfRegisters() {
		return nil
	}
	users := strings.TrimSpace(c.engine.Getenv(pluginsVariable))
	if users == "" {
		c.Env = append(c.Env, pluginsVariable+"=on")
	}
	c.plugins = slices.Contains([]string{"", "on", "force"}, strings.ToLower(users))
	return nil
}

// nextBootID is the id after a switch of role. The SGLang plug-in derives the same one.
func nextBootID(id string) string {
	return uuid.NewSHA1(uuid.MustParse(id), []byte("role switch")).String()
}

// decideRegistrar is called once the agent could register the engine itself, and reports whether it now must.
// A plug-in registers before the engine is healthy, so an engine that has not done so by then has none.
func (p *publisher) decideRegistrar() bool {
	s, d := p.search, p.observer.describer
	lacksRanks := slices.ContainsFunc(s.latest, func(e engine.Summary) bool { return e.State == engine.Incomplete })
	switch {
	case len(s.latest) > 0 && !lacksRanks:
		p.config.Log.Info("a plug-in has registered the engine's spec and ranks")
		d.registrar = byPlugins
	case time.Since(s.failedAt) < pluginRetry:
	case !lacksRanks && p.config.hasForeignConnector() && p.incompleteProbes < patientProbes: // It may register later than ours do.
		p.incompleteProbes++
	case !lacksRanks:
		d.registrar = byAgent
	case p.incompleteProbes < patientProbes:
		p.incompleteProbes++
	default:
		// The plug-in's spec is fixed, and would keep the boot incomplete for good.
		const warning = "only some ranks were registered by a plug-in, so the agent has registered the engine: " +
			"give every node an agent and the Python package, or set " + pluginsVariable + "=off"
		p.newBoot(uuid.NewString())
		d = p.observer.describer
		d.registrar, d.warnings = byAgent, []string{warning}
	}
	return d.registrar == byAgent
}

// followPlugins joins the boot that a plug-in has begun at a switch of role, if the agent has missed the switch.
func (p *publisher) followPlugins(ctx context.Context) bool {
	superseded := func(l *lease) bool { return engine.CodeOf(l.registration().Err()) == engine.CodeSuperseded }
	if p.replaced || !slices.ContainsFunc(p.held(), superseded) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	current, _, err := p.client.Get(ctx, p.config.Name)
	if err != nil {
		return false
	}
	id := p.pluginBootID
	for range maxMissedSwitches {
		id = nextBootID(id)
		if id == current.BootID {
			p.switchBoot(id)
			return true
		}
	}
	p.replaced = true
	return false
}
