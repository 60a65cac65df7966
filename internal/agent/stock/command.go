package stock

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/syntax"

	"github.com/kvregistry/kvregistry/internal/agent/settings"
)

var (
	// wrapper matches the programs that run a command on this machine, with its files, ports and environment.
	wrapper = regexp.MustCompile(`^(python[0-9.]*|env|exec|uv|conda|micromamba|numactl|taskset|nice|nohup|stdbuf|time|tini|dumb-init)$`)
	// elsewhere matches the programs that run a command with other files, ports or variables than ours.
	elsewhere = regexp.MustCompile(`^(docker|podman|nerdctl|apptainer|singularity|enroot|kubectl|ssh|srun)$`)
	shell     = regexp.MustCompile(`^(sh|bash|dash|ash)$`)
	// plainScript matches the options with which a shell runs a script, and no profile before it.
	plainScript = regexp.MustCompile(`^(-[euvx]*o pipefail |-[euvx]+ )*-[euvx]*c[euvx]*$`)
)

// Unknown returns an engine whose command line tells nothing.
func (kinds Kinds) Unknown(getenv func(string) string) *Engine {
	return &Engine{
		Launch: Launch{SelfRegisters: true, APIKey: getenv("VLLM_API_KEY")}, Settings: settings.Settings{}, Getenv: getenv, kinds: kinds,
	}
}

// Read reads an engine's command line, and the files that it names. No error quotes a key.
func (kinds Kinds) Read(command []string, getenv func(string) string) (*Engine, error) {
	env := &variables{inherited: getenv, assigned: map[string]string{}}
	for i, word := range command {
		for _, k := range kinds {
			if args, ok := k.Arguments(command[i:]); ok {
				e := &Engine{Recognized: true, Getenv: env.get, kind: k, kinds: kinds}
				if err := k.Read(e, args); err != nil {
					return nil, fmt.Errorf("the engine's command line: %w", err)
				}
				e.Model = e.readModelConfig()
				return e, nil
			}
		}
		if shell.MatchString(filepath.Base(word)) {
			if words, ok := env.readShell(command[i+1:]); ok {
				return kinds.Read(words, env.get)
			}
		}
		if !wrapper.MatchString(filepath.Base(command[0])) || elsewhere.MatchString(filepath.Base(word)) {
			break
		}
		if name, value, ok := strings.Cut(word, "="); ok {
			env.assigned[name] = value
		}
	}
	e := kinds.Unknown(env.get)
	e.InShell = slices.ContainsFunc(command, func(word string) bool { return shell.MatchString(filepath.Base(word)) })
	return e, nil
}

// After returns what follows one of the given beginnings, whose first word may have a folder.
func After(words []string, beginnings ...string) (rest []string, ok bool) {
	for _, beginning := range beginnings {
		want := strings.Fields(beginning)
		if len(words) >= len(want) && filepath.Base(words[0]) == want[0] && slices.Equal(words[1:len(want)], want[1:]) {
			return words[len(want):], true
		}
	}
	return nil, false
}

// variables are the engine's environment.
type variables struct {
	inherited func(string) string
	assigned  map[string]string
}

func (v *variables) get(name string) string {
	if value, ok := v.assigned[name]; ok {
		return value
	}
	return v.inherited(name)
}

// readShell returns the command in the arguments of `sh -c SCRIPT`, if only `set` and `export` come before it. It runs nothing, and so
// gives up on a command's output, and on a variable that it does not know, which the shell may set itself.
func (v *variables) readShell(args []string) (words []string, ok bool) {
	last := len(args) - 1
	if last < 1 || !plainScript.MatchString(strings.Join(args[:last], " ")) {
		return nil, false
	}
	script, err := syntax.NewParser().Parse(strings.NewReader(args[last]), "")
	if err != nil {
		return nil, false
	}
	inner := &variables{inherited: v.get, assigned: map[string]string{}}
	config := &expand.Config{Env: expand.FuncEnviron(inner.get), NoUnset: true}
	for _, statement := range script.Stmts {
		if words != nil || statement.Background {
			return nil, false
		}
		var assignments []*syntax.Assign
		switch c := statement.Cmd.(type) {
		case *syntax.DeclClause:
			assignments, ok = c.Args, c.Variant.Value == "export"
		case *syntax.CallExpr:
			words, err = expand.Fields(config, c.Args...)
			assignments, ok = c.Assigns, err == nil && len(words) > 0
		default:
			ok = false
		}
		if !ok || !inner.assign(config, assignments) {
			return nil, false
		}
		if len(words) > 0 && words[0] == "set" {
			words = nil
		}
	}
	command := []string{"env"}
	for name, value := range inner.assigned {
		command = append(command, name+"="+value)
	}
	known := len(words) > 0 && (wrapper.MatchString(filepath.Base(words[0])) || len(words) > 1 && words[1] == "serve")
	return append(command, words...), known
}

func (v *variables) assign(config *expand.Config, assignments []*syntax.Assign) bool {
	for _, a := range assignments {
		value, err := expand.Literal(config, a.Value)
		if err != nil || a.Naked || a.Append || a.Array != nil {
			return false
		}
		v.assigned[a.Name.Value] = value
	}
	return true
}
