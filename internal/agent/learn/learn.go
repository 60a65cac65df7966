// Package learn finds out what an unmodified engine is, from its command line, its
// own routes and its model's config.json. Each kind of engine has one file.
package learn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// kind is what differs between vLLM and SGLang.
type kind interface {
	// arguments returns what follows the words that start this kind of engine, if words begins with them.
	arguments(words []string) (args []string, ok bool)
	// read fills in the engine's settings and its Launch.
	read(e *Engine, args []string) error
	// ask adds to the settings. It returns errOtherKind if the server is of another kind.
	ask(ctx context.Context, at Server, s settings) error
	listener(e *Engine) listener
	describe(e *Engine, given *engine.Spec, r *Report)
}

func kinds() []kind { return []kind{sglang{}, vllm{}} }

// Registrar says who registers an engine's spec.
type Registrar int

// An engine that is not known to be stock may register itself, with the client.
const (
	MaybeItself Registrar = iota
	Agent
)

// Launch is what must be known before the engine starts.
type Launch struct {
	Registrar Registrar
	// Name is the one in the settings of the vLLM plug-in.
	Name   string
	APIKey string
	// NodeRank is above 0 on a node of a multi-node engine that has no API server.
	NodeRank int
}

// Engine is what is known of one engine. It does not change.
type Engine struct {
	Launch
	// kind is nil while it is not known.
	kind kind
	// recognized says that the command line was read, so that what it leaves out has its default.
	recognized bool
	settings   settings
	model      modelConfig
	// connectors are all of vLLM's, and transfer is the one between engines.
	connectors []transfer
	transfer   transfer
	getenv     func(string) string
}

// Report is an engine's own account of itself.
type Report struct {
	Facts    Facts
	Warnings []string
	// Workers are the ranks, where they follow from the command line.
	Workers []engine.Worker
	// NoRole says why an engine of a known kind has no role among the facts.
	NoRole string
	// Switched says that the engine no longer has the role that it started in.
	Switched bool
}

func (r *Report) warn(format string, args ...any) {
	r.Warnings = append(r.Warnings, fmt.Sprintf(format, args...))
}

// wrapper matches the programs that run a command on this machine, with its files, ports and environment.
var wrapper = regexp.MustCompile(`^(python[0-9.]*|env|uv|conda|micromamba|numactl|taskset|nice|nohup|stdbuf|time|tini|dumb-init)$`)

// elsewhere matches the programs that run a command with other files, ports or variables than ours.
var elsewhere = regexp.MustCompile(`^(docker|podman|nerdctl|apptainer|singularity|enroot|kubectl|ssh|srun)$`)

// Unknown returns an engine whose command line tells nothing.
func Unknown(getenv func(string) string) *Engine {
	return &Engine{Launch: Launch{APIKey: getenv("VLLM_API_KEY")}, settings: settings{}, getenv: getenv}
}

// Read reads an engine's command line, and the files that it names. No error quotes a key.
func Read(command []string, getenv func(string) string) (*Engine, error) {
	assigned := map[string]string{}
	lookup := func(name string) string {
		if value, ok := assigned[name]; ok {
			return value
		}
		return getenv(name)
	}
	for i, word := range command {
		for _, k := range kinds() {
			if args, ok := k.arguments(command[i:]); ok {
				e := &Engine{kind: k, recognized: true, getenv: lookup}
				if err := k.read(e, args); err != nil {
					return nil, fmt.Errorf("the engine's command line: %w", err)
				}
				e.model = e.readModelConfig()
				return e, nil
			}
		}
		if !wrapper.MatchString(filepath.Base(command[0])) || elsewhere.MatchString(filepath.Base(word)) {
			break
		}
		if name, value, ok := strings.Cut(word, "="); ok {
			assigned[name] = value
		}
	}
	return Unknown(lookup), nil
}

// after returns what follows one of the given beginnings, whose first word may have a folder.
func after(words []string, beginnings ...string) (rest []string, ok bool) {
	for _, beginning := range beginnings {
		want := strings.Fields(beginning)
		if len(words) >= len(want) && filepath.Base(words[0]) == want[0] && slices.Equal(words[1:len(want)], want[1:]) {
			return words[len(want):], true
		}
	}
	return nil, false
}

// Getenv returns a variable as the engine will see it, after any assignment in its command line.
func (e *Engine) Getenv(name string) string { return e.getenv(name) }

// Recognized reports whether the command line is that of a known kind of engine.
func (e *Engine) Recognized() bool { return e.recognized }

// Known reports whether the command line or the routes have shown the engine's kind.
func (e *Engine) Known() bool { return e.kind != nil }

// Answered reports whether the engine's routes have told something.
func (e *Engine) Answered() bool { return e.settings.has(versionKey) }

// Ask returns the engine with what its routes have told. That may be a part, if there is an error too.
// A server of no known kind is no error.
func (e *Engine) Ask(ctx context.Context, at Server) (*Engine, error) {
	candidates := kinds()
	if e.kind != nil {
		candidates = []kind{e.kind}
	}
	var first error
	for _, k := range candidates {
		told := *e
		told.settings = maps.Clone(e.settings)
		err := k.ask(ctx, at, told.settings)
		if told.Answered() {
			told.kind = k
			told.model = told.readModelConfig()
			return &told, err
		}
		if !errors.Is(err, errOtherKind) {
			first = cmp.Or(first, err)
		}
	}
	return e, first
}

// Describe says what the engine is. given is the operator's spec, which has the endpoint, and may
// have a role or connector that the engine does not tell.
func (e *Engine) Describe(given *engine.Spec) Report {
	r := Report{Facts: Facts{}}
	if e.kind != nil {
		e.model.describe(e.kind, &r)
		e.kind.describe(e, given, &r)
	}
	return r
}
