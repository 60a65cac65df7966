package operate

import (
	"context"
	"slices"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// Match is the engine that was found for a name, an id or an address.
type Match struct {
	Given  string         `json:"given"`
	Engine engine.Summary `json:"engine"`
	// EarlierBoot is set when Given is an id or an address of a boot that is over.
	EarlierBoot *engine.Boot `json:"earlier_boot,omitzero"`
}

// resolve has the registry find the engine. Among several it prefers those whose role fits.
func resolve(ctx context.Context, c *client.Client, text string, fits func(engine.Role) bool) (Match, error) {
	m := Match{Given: text}
	reply, _, err := c.Resolve(ctx, text)
	if err != nil {
		return m, err
	}
	found := reply.Matches
	if fitting := slices.DeleteFunc(slices.Clone(found), func(m engine.Match) bool { return !fits(m.Role) }); len(fitting) > 0 {
		found = fitting
	}
	switch {
	case len(found) == 0:
		return m, engine.Errorf(engine.CodeNotFound, "no engine in namespace %s has the name, id or address %q", c.Namespace(), text)
	case found[0].By == engine.ByPartOfName:
		return m, engine.Errorf(engine.CodeNotFound, "no engine in namespace %s has the name, id or address %q: did you mean %s?",
			c.Namespace(), text, found[0].Name)
	case len(found) > 1:
		return m, engine.Errorf(engine.CodeInvalid, "%s matches %d engines, among them %s and %s: give a name", text, len(found),
			found[0].Name, found[1].Name)
	}
	s, _, err := c.Get(ctx, found[0].Name)
	if err != nil {
		return m, err
	}
	m.Engine, m.EarlierBoot = *s, found[0].EarlierBoot
	return m, nil
}
