package registry

import (
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const maxMatches = 256

// Resolve finds the engines that a piece of a log line stands for, as this replica knows them now.
// Each namespace gives only its best kind of match, and down engines only if no live one matches.
func (r *Registry) Resolve(text string, namespaces []engine.Namespace) (found engine.Matches) {
	ways := waysToRead(text)
	for _, namespace := range namespaces {
		if len(found.Matches) <= maxMatches {
			found.Matches = append(found.Matches, bestMatches(r.view.Snapshot(namespace.Name, nil).Boots, ways)...)
		}
	}
	found.Truncated = len(found.Matches) > maxMatches
	found.Matches = found.Matches[:min(len(found.Matches), maxMatches)]
	return found
}

// reading is one thing that a text may be.
type reading struct {
	by   string
	fits func(*view.Boot) bool
	// earlier is set instead of fits, for a reading that looks at a name's history.
	earlier func(*store.Record, *engine.Boot) bool
}

// waysToRead returns the readings of a text, the best first.
func waysToRead(given string) []reading {
	text := strings.TrimFunc(given, copiedAlong)
	if text == "" {
		return nil
	}
	host, port := splitAddress(text)
	text = strings.TrimRight(text, ":")
	bootID, _ := engine.ParseUUID("", text)
	lower := strings.ToLower(text)
	// Commands and pages show the first eight digits of a boot id.
	isBoot := func(id string) bool { return id == bootID || len(text) == 8 && strings.EqualFold(id[:8], text) }
	return []reading{
		{by: engine.ByName, fits: func(b *view.Boot) bool { return b.Summary.Name == given }},
		{by: engine.ByName, fits: func(b *view.Boot) bool { return b.Summary.Name == text }},
		{by: engine.ByEngineID, fits: func(b *view.Boot) bool { return view.HasSorted(b.EngineIDs, text) }},
		{by: engine.ByBootID, fits: func(b *view.Boot) bool { return isBoot(b.Summary.BootID) }},
		{by: engine.ByAddress, fits: func(b *view.Boot) bool { return port != 0 && b.KnowsHost(host) && listensOn(b, host, port) }},
		{by: engine.ByHost, fits: func(b *view.Boot) bool { return port == 0 && view.HasSorted(b.AllHosts, host) }},
		// What the current boot had in a rank that it has lost.
		{by: engine.ByAddress, fits: func(b *view.Boot) bool { return listenedOn(b.Record, b.Summary.BootID, host, port) }},
		{by: engine.ByHost, fits: func(b *view.Boot) bool { return port == 0 && b.KnowsHost(host) }},
		{by: engine.ByEngineID, fits: func(b *view.Boot) bool { return view.HasSorted(b.Record.Boot.EngineIDs, text) }},
		{by: engine.ByEarlierBoot, earlier: func(rec *store.Record, b *engine.Boot) bool {
			return isBoot(b.BootID) || slices.Contains(b.EngineIDs, text) || listenedOn(rec, b.BootID, host, port) ||
				port == 0 && slices.ContainsFunc(b.Hosts, func(h string) bool { return strings.EqualFold(h, host) })
		}},
		{by: engine.ByPartOfName, fits: func(b *view.Boot) bool {
			return lower != "" && strings.Contains(strings.ToLower(b.Summary.Name), lower)
		}},
	}
}

// copiedAlong reports whether a character at the edge of a text is none of it. Colons and square brackets may be an IPv6 address's.
func copiedAlong(r rune) bool {
	return unicode.In(r, unicode.White_Space, unicode.Cf, unicode.Quotation_Mark) || strings.ContainsRune("`,;.!?(){}<>", r)
}

var (
	// urlParts has a URL's host and port, with or without a scheme, a user, a path or a query.
	urlParts = regexp.MustCompile(`^(?:[^/?#]*//)?(?:[^/?#@]*@)?([^/?#]*)`)
	// hostAndPort also reads them as Python prints a socket's address, and with punctuation after the port.
	hostAndPort = regexp.MustCompile(`^\[?(.+?)(?::|['"], ?)(\d{1,5})[]:)'"]*$`)
)

// splitAddress reads a URL, "host:port" or a bare host, whose port is 0.
func splitAddress(text string) (host string, port int) {
	text = urlParts.FindStringSubmatch(text)[1]
	parts := hostAndPort.FindStringSubmatch(text)
	if _, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
		return engine.CanonicalHost(text), 0
	} else if parts == nil {
		return engine.CanonicalHost(strings.TrimRight(text, ":")), 0
	}
	port, _ = strconv.Atoi(parts[2]) // They are digits.
	return engine.CanonicalHost(parts[1]), port
}

func bestMatches(boots []*view.Boot, ways []reading) (matches []engine.Match) {
	for _, way := range ways {
		earlier := func(b *view.Boot) int {
			return slices.IndexFunc(b.Record.Past, func(past engine.Boot) bool { return way.earlier(b.Record, &past) })
		}
		if way.earlier != nil {
			way.fits = func(b *view.Boot) bool { return earlier(b) >= 0 }
		}
		found := selectByName(boots, way.fits)
		found = prefer(found, func(e Engine) bool { return e.Summary().State != engine.Down })
		found = prefer(found, func(e Engine) bool { return !e.Summary().EndpointTaken() })
		for _, e := range found[:min(len(found), maxMatches+1)] {
			m := engine.Match{Namespace: e.Summary().Namespace, Name: e.Summary().Name, Role: e.Summary().Role, By: way.by}
			if way.earlier != nil {
				m.EarlierBoot = &e.boot.Record.Past[earlier(e.boot)]
			}
			matches = append(matches, m)
		}
		if len(matches) > 0 {
			break
		}
	}
	return matches
}

// prefer keeps the engines that pass, unless none does.
func prefer(engines []Engine, pass func(Engine) bool) []Engine {
	if !slices.ContainsFunc(engines, pass) {
		return engines
	}
	return slices.DeleteFunc(engines, func(e Engine) bool { return !pass(e) })
}
