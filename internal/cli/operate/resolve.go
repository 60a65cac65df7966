package operate

import (
	"cmp"
	"context"
	"net"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// Match is the engine that was found for a name, an engine id or an address.
type Match struct {
	Given  string         `json:"given"`
	Engine engine.Summary `json:"engine"`
	// EarlierBoot is set when Given is the engine id of a boot that is over.
	EarlierBoot *engine.Boot `json:"earlier_boot,omitzero"`
}

// resolve tries the text as a name, an engine id, a host:port or URL, a host, and
// the engine id of an earlier boot. Among several matches it prefers those that
// are live, and then those whose role fits.
func resolve(ctx context.Context, c *client.Client, text string, fits func(engine.Role) bool) (Match, error) {
	m := Match{Given: text}
	if engine.CheckName("", text) == nil {
		s, _, err := c.Get(ctx, text)
		if err == nil {
			m.Engine = *s
		}
		if engine.CodeOf(err) != engine.CodeNotFound {
			return m, err
		}
	}
	text = strings.Trim(text, " \t\r\n'\"`,;.()<>") // Punctuation that was copied from a log line.
	if text != m.Given && text != "" {
		return resolve(ctx, c, text, fits)
	}
	if text == "" {
		return m, engine.Errorf(engine.CodeInvalid, "%q is not a name, an engine id or a host:port", m.Given)
	}
	for _, q := range []client.ListQuery{{EngineID: text}, addressQuery(text)} {
		q.State = "all"
		list, _, err := c.List(ctx, q)
		if engine.CodeOf(err) == engine.CodeInvalid { // Not an address, then.
			continue
		}
		if err != nil {
			return m, err
		}
		found := prefer(list.Engines, func(s engine.Summary) bool { return s.State != engine.Down })
		found = prefer(found, func(s engine.Summary) bool { return !s.EndpointTaken() })
		found = prefer(found, func(s engine.Summary) bool { return fits(s.Role) })
		switch len(found) {
		case 0:
		case 1:
			m.Engine = found[0]
			return m, nil
		default:
			return m, engine.Errorf(engine.CodeInvalid, "%s matches %d engines, among them %s and %s: give a name", text, len(found), found[0].Name, found[1].Name)
		}
	}
	return m, findEarlierBoot(ctx, c, &m)
}

// addressQuery reads "tcp://host:port/path", "host:port" or a bare host.
func addressQuery(text string) client.ListQuery {
	if _, rest, ok := strings.Cut(text, "://"); ok {
		text, _, _ = strings.Cut(rest, "/")
	}
	if _, _, err := net.SplitHostPort(text); err == nil {
		return client.ListQuery{Address: text}
	}
	return client.ListQuery{Host: cmp.Or(text, "-")}
}

// prefer keeps the engines that pass, unless none does.
func prefer(engines []engine.Summary, pass func(engine.Summary) bool) []engine.Summary {
	if !slices.ContainsFunc(engines, pass) {
		return engines
	}
	return slices.DeleteFunc(engines, func(s engine.Summary) bool { return !pass(s) })
}

func findEarlierBoot(ctx context.Context, c *client.Client, m *Match) error {
	list, _, err := c.List(ctx, client.ListQuery{State: "all"})
	if err != nil {
		return err
	}
	found := make([]*engine.Boot, len(list.Engines))
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(8)
	for i, s := range list.Engines {
		reads.Go(func() error {
			history, _, err := c.Cached().History(ctx, s.Name)
			if engine.CodeOf(err) == engine.CodeNotFound {
				return nil
			} else if err != nil {
				return err
			}
			if at := slices.IndexFunc(history.Boots, func(b engine.Boot) bool { return slices.Contains(b.EngineIDs, m.Given) }); at >= 0 {
				found[i] = &history.Boots[at]
			}
			return nil
		})
	}
	if err := reads.Wait(); err != nil {
		return err
	}
	for i, boot := range found {
		if boot == nil {
			continue
		}
		m.Engine = list.Engines[i]
		if boot.BootID != m.Engine.BootID {
			m.EarlierBoot = boot
		}
		return nil
	}
	return engine.Errorf(engine.CodeNotFound, "no engine in namespace %s has the name, engine id or address %q", c.Namespace(), m.Given)
}
