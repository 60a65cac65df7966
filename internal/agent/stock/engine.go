// Package stock finds out what an unmodified engine is and how it is doing, from its command line, its own
// routes and its model's files. What differs between engines is a Kind, and each has a package of its own.
package stock

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/checkpoint"
	"github.com/kvregistry/kvregistry/internal/agent/facts"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/settings"
	"github.com/kvregistry/kvregistry/internal/agent/weights"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

var (
	// ErrCannotStart is for a command line that the engine is known to fail on.
	ErrCannotStart = errors.New("the engine cannot start")
	// ErrNeedsKey means that asking again will not help.
	ErrNeedsKey = errors.New("the engine's API key is missing or wrong: set KVREGISTRY_ENGINE_API_KEY")
	// ErrOtherKind means that the server does not answer as an engine of this kind would.
	ErrOtherKind = errors.New("the server has no such route")
)

// Kind is what differs between vLLM and SGLang.
type Kind interface {
	// Arguments returns what follows the words that start this kind of engine, if words begins with them.
	Arguments(words []string) (args []string, ok bool)
	// Read fills in the engine's Settings and its Launch.
	Read(e *Engine, args []string) error
	// HostVariables tell the engine which address its ranks give to peers. The first one that is set wins.
	HostVariables() []string
	// Variables returns what the engine needs in order to be reached by peers at the given address of this machine.
	Variables(e *Engine, address string) map[string]string

	// Ask adds what the engine's routes tell to the settings.
	Ask(ctx context.Context, at probe.Server, s settings.Settings) error
	// HasSwitched reports whether the engine has taken another role since Ask.
	HasSwitched(ctx context.Context, at probe.Server, s settings.Settings) bool
	Describe(e *Engine, given *engine.Spec, r *Report)

	// Folder returns where a model's config.json is, or "", and Checkpoint the files that the engine loads.
	Folder(e *Engine, model string) string
	Checkpoint(e *Engine, loadFormat string) weights.Checkpoint

	// Probes reports whether the server answers as an engine of this kind.
	Probes(ctx context.Context, at probe.Server) (Probes, bool)
	Bootstrap() *Bootstrap
}

// Kinds are those that an engine may be of.
type Kinds []Kind

// Launch is what must be known before the engine starts.
type Launch struct {
	// SelfRegisters says that the engine is not known to be stock, and so may register itself with the client.
	SelfRegisters bool
	// Name and Endpoint are those in the settings of the vLLM plug-in.
	Name      string
	Endpoint  facts.Fact
	APIKey    string
	Listener  Listener
	Connector engine.Connector
	// NodeRank is above 0 on a node of a multi-node engine that has no API server.
	NodeRank int
	// PortRanks are the DP ranks of an engine that serves each on a port of its own, from the listener's upwards.
	PortRanks []int
	// GuessesAddress says that, without a host variable, the ranks give peers the address of the default route.
	// GuessesByHostname says that they try the host name's next.
	GuessesAddress, GuessesByHostname bool
}

// Listener is where a command line makes the engine serve HTTP.
type Listener struct {
	Host string
	// Port is 0 if the engine serves no HTTP over TCP.
	Port int
	TLS  bool
	// DualStack says that the host :: takes IPv4 too.
	DualStack bool
}

// ListenerOf reads the flags that both kinds spell alike.
func ListenerOf(s settings.Settings, defaultHost string, defaultPort int) Listener {
	if s.Has("uds") || s.On("grpc") {
		return Listener{}
	}
	host := strings.Trim(cmp.Or(s.Text("host"), defaultHost), "[]")
	return Listener{Host: host, Port: cmp.Or(s.Number("port"), defaultPort), TLS: s.Has("ssl_certfile")}
}

// Engine is what is known of one engine. It does not change once it has been read.
type Engine struct {
	Launch
	// Recognized says that the command line was read, so that what it leaves out has its default.
	Recognized bool
	// InShell says that the command is a shell with a script that is too much to read.
	InShell  bool
	Settings settings.Settings
	Model    checkpoint.Config
	// Getenv returns a variable as the engine will see it, after any assignment in its command line.
	Getenv func(string) string

	// kind is nil while it is not known.
	kind  Kind
	kinds Kinds
}

// Report is an engine's own account of itself.
type Report struct {
	Facts    facts.Facts
	Warnings []string
	// StockWarnings are void once a plug-in, or the engine itself, gives the spec.
	StockWarnings []string
	// Workers are the ranks, where they follow from the command line.
	Workers []engine.Worker
	// SideChannels are NIXL's on this node, one for each DP rank.
	SideChannels []engine.HostPort
	// NoRole says why an engine of a known kind has no role among the facts.
	NoRole string
	// Standalone says that the engine has no connector to others, and so neither ranks to show nor a bootstrap server.
	Standalone bool
	// Switched says that the engine no longer has the role that it started in.
	Switched bool
}

// Warn adds a warning.
func (r *Report) Warn(format string, args ...any) {
	r.Warnings = append(r.Warnings, fmt.Sprintf(format, args...))
}

// SetStandalone describes an engine that moves no KV to or from others, unless the operator has given it a side.
func (r *Report) SetStandalone(given *engine.Spec, source string) {
	if given.Role == "" || given.Role == engine.Both {
		r.Standalone = true
		r.Facts.Set("role", engine.Both, source)
		r.Facts.AddFeature(fleet.FeatureStandalone, true, source)
	}
}

// WarnIfStock adds one of the StockWarnings.
func (r *Report) WarnIfStock(format string, args ...any) {
	r.StockWarnings = append(r.StockWarnings, fmt.Sprintf(format, args...))
}

// Known reports whether the command line or the routes have shown the engine's kind.
func (e *Engine) Known() bool { return e.kind != nil }

// Answered reports whether the engine's routes have told something.
func (e *Engine) Answered() bool { return e.Settings.Has(settings.VersionKey) }

// HostIP returns the address that a variable gives the engine's ranks, if one does, and the variable that does or would.
func (e *Engine) HostIP() (address, variable string) {
	if e.kind == nil {
		return "", ""
	}
	variables := e.kind.HostVariables()
	variable = variables[max(slices.IndexFunc(variables, func(name string) bool { return e.Getenv(name) != "" }), 0)]
	return strings.Trim(e.Getenv(variable), "[] "), variable
}

// Variables is the Kind's, for a recognized engine.
func (e *Engine) Variables(address string) map[string]string { return e.kind.Variables(e, address) }

// With returns the engine as it is with more variables.
func (e *Engine) With(variables map[string]string) *Engine {
	with := *e
	with.Getenv = func(name string) string { return cmp.Or(e.Getenv(name), variables[name]) }
	return &with
}

// Ask returns the engine with what its routes have told. That may be a part, if there is an error too.
// A server of no known kind is no error.
func (e *Engine) Ask(ctx context.Context, at probe.Server) (_ *Engine, failure error) {
	candidates := e.kinds
	if e.kind != nil {
		candidates = Kinds{e.kind}
	}
	for _, k := range candidates {
		told := *e
		told.Settings = maps.Clone(e.Settings)
		err := k.Ask(ctx, at, told.Settings)
		if told.Answered() {
			told.kind = k
			told.Model = told.readModelConfig()
			return &told, err
		}
		if failure == nil {
			failure = Optional(err)
		}
	}
	return e, failure
}

// HasSwitched reports whether the engine has taken another role since Ask.
func (e *Engine) HasSwitched(ctx context.Context, at probe.Server) bool {
	return e.kind != nil && e.kind.HasSwitched(ctx, at, e.Settings)
}

// Describe says what the engine is. given is the operator's spec, which has the endpoint, and may
// have a role or connector that the engine does not tell.
func (e *Engine) Describe(given *engine.Spec) Report {
	r := Report{Facts: facts.Facts{}}
	if e.kind != nil {
		r.Warnings = e.Model.Describe(r.Facts)
		e.kind.Describe(e, given, &r)
	}
	return r
}

// Ask gets a route by which an engine describes itself, and tells a final refusal from a passing fault.
func Ask(ctx context.Context, at probe.Server, path string) ([]byte, error) {
	body, err := at.Get(ctx, path)
	switch status := probe.StatusOf(err); {
	case status == 0:
		return body, err
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		return nil, fmt.Errorf("%s answered %d: %w", path, status, ErrNeedsKey)
	case status < http.StatusInternalServerError && status != http.StatusTooManyRequests, status == http.StatusNotImplemented:
		return nil, ErrOtherKind
	default:
		return nil, fmt.Errorf("%s answered %d", path, status)
	}
}

// AskJSON decodes what Ask returns.
func AskJSON(ctx context.Context, at probe.Server, path string, into any) error {
	body, err := Ask(ctx, at, path)
	if err == nil && json.Unmarshal(body, into) != nil {
		return ErrOtherKind
	}
	return err
}

// Optional is for a route that some releases or settings lack.
func Optional(err error) error {
	if errors.Is(err, ErrOtherKind) {
		return nil
	}
	return err
}
