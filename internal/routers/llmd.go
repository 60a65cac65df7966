package routers

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/google/renameio/v2"
	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	llmdMaxBytes  = 1 << 20
	llmdRoleLabel = "llm-d.ai/role"
	// labelEndpoint keeps the URL, of which llm-d has only the address and port.
	labelEndpoint = "kvregistry_endpoint"
)

var llmdRoles = map[engine.Role]string{engine.Prefill: "prefill", engine.Decode: "decode", engine.Both: "prefill-decode"}

// LLMDOptions configure the file of llm-d's file-discovery plugin.
type LLMDOptions struct {
	// Path is written as JSON if it ends in .json, and otherwise as YAML.
	Path string
	// Namespace is given to every entry.
	Namespace string
	// Owner marks this feed's entries. Any others are kept.
	Owner string
	Log   *slog.Logger
}

type llmdFile struct{ LLMDOptions }

type llmdEntry struct {
	Name      string            `yaml:"name"`
	Namespace string            `yaml:"namespace,omitempty"`
	Address   string            `yaml:"address"`
	Port      string            `yaml:"port"`
	Labels    map[string]string `yaml:"labels,omitempty"`
	// Rest holds the fields of someone else's entry that we do not know.
	Rest map[string]any `yaml:",inline"`
}

type llmdDocument struct {
	Endpoints []llmdEntry    `yaml:"endpoints"`
	Rest      map[string]any `yaml:",inline"`
}

// NewLLMD returns a Router that writes llm-d's discovery file. It refuses a
// file that holds something else.
func NewLLMD(o LLMDOptions) (Router, error) {
	if info, err := os.Stat(filepath.Dir(o.Path)); o.Path == "" || err != nil || !info.IsDir() {
		return nil, fmt.Errorf("the discovery file is %q: want a file in a directory that exists", o.Path)
	}
	f := &llmdFile{o}
	if _, _, err := f.read(); err != nil {
		return nil, err
	}
	return f, nil
}

func (f *llmdFile) Close() {}

func (f *llmdFile) read() (raw []byte, entries []llmdEntry, err error) {
	raw, err = os.ReadFile(f.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, nil
	} else if err != nil {
		return nil, nil, err
	}
	var doc llmdDocument
	err = yaml.Unmarshal(raw, &doc)
	if err == nil && len(doc.Rest) > 0 {
		err = errors.New("it has fields besides endpoints")
	}
	if err != nil {
		return nil, nil, fmt.Errorf("%s is not an llm-d discovery file, and will not be overwritten: %w", f.Path, err)
	}
	return raw, doc.Endpoints, nil
}

func (f *llmdFile) Recall(context.Context) ([]Target, error) {
	_, entries, err := f.read()
	var targets []Target
	for _, e := range entries {
		if boots := parseBoots(e.Labels[labelBoots]); e.Labels[labelOwner] == f.Owner && boots != nil {
			targets = append(targets, Target{URL: e.Labels[labelEndpoint], Role: keyOf(llmdRoles, e.Labels[llmdRoleLabel]), Labels: e.Labels, Boots: boots})
		}
	}
	return targets, err
}

func (f *llmdFile) Sync(_ context.Context, targets []Target) Progress {
	old, entries, err := f.read()
	if err != nil {
		return Progress{Problems: []error{err}}
	}
	entries, problems := f.merge(entries, targets)
	data, err := f.encode(entries)
	// llm-d would refuse a larger file, and keep its old list with the dead engines in it.
	for err == nil && len(data) > llmdMaxBytes && len(entries) > 0 && entries[len(entries)-1].Labels[labelOwner] == f.Owner {
		problems = append(problems, fmt.Errorf("some engines are left out: llm-d reads at most %d bytes", llmdMaxBytes))
		entries = entries[:min(len(entries)-1, max(len(entries)*llmdMaxBytes/len(data), len(entries)-len(targets)))]
		data, err = f.encode(entries)
	}
	if err == nil && !bytes.Equal(data, old) {
		// By rename, since llm-d would read a truncated file as an empty fleet.
		err = renameio.WriteFile(f.Path, data, 0o644, renameio.WithTempDir(filepath.Dir(f.Path)))
		if err == nil {
			f.Log.Info("wrote the discovery file", "path", f.Path, "endpoints", len(entries))
		} else if cause := errors.Unwrap(err); cause != nil {
			err = cause // Without the temporary name, which differs at each try.
		}
	}
	if err != nil {
		problems = append(problems, fmt.Errorf("writing %s: %w", f.Path, err))
	}
	return Progress{Problems: problems}
}

// merge returns the entries of others, then ours.
func (f *llmdFile) merge(old []llmdEntry, targets []Target) (entries []llmdEntry, problems []error) {
	entries = []llmdEntry{}
	taken := map[string]bool{}
	for _, e := range old {
		if e.Labels[labelOwner] != f.Owner {
			entries = append(entries, e)
			taken[e.identity()], taken[e.Address+":"+e.Port] = true, true
		}
	}
	for _, t := range targets {
		e, err := f.entry(t)
		if err == nil && (taken[e.identity()] || taken[e.Address+":"+e.Port]) {
			err = errors.New("the file has another entry with that name or address")
		}
		if err != nil {
			problems = append(problems, fmt.Errorf("engine %s at %s is left out: %w", t.Boots[0].Name, t.URL, err))
			continue
		}
		entries = append(entries, e)
		taken[e.identity()] = true
	}
	return entries, problems
}

func (e llmdEntry) identity() string { return cmp.Or(e.Namespace, "default") + "/" + e.Name }

func (f *llmdFile) entry(t Target) (llmdEntry, error) {
	at, _ := (&engine.Spec{Endpoint: t.URL}).EndpointAddress()
	ip, err := netip.ParseAddr(at.Host)
	ip = ip.Unmap()
	if err != nil || !ip.Is4() {
		return llmdEntry{}, errors.New("llm-d takes only an IPv4 address as the host")
	}
	labels := map[string]string{}
	maps.Copy(labels, t.Labels)
	maps.Copy(labels, map[string]string{llmdRoleLabel: llmdRoles[t.Role], labelOwner: f.Owner, labelBoots: t.Boots.String(), labelEndpoint: t.URL})
	return llmdEntry{Name: t.Boots[0].Name, Namespace: f.Namespace, Address: ip.String(), Port: strconv.Itoa(at.Port), Labels: labels}, nil
}

func (f *llmdFile) encode(entries []llmdEntry) ([]byte, error) {
	if !strings.EqualFold(filepath.Ext(f.Path), ".json") {
		return yaml.Marshal(llmdDocument{Endpoints: entries})
	}
	objects := make([]map[string]any, len(entries))
	for i, e := range entries {
		objects[i] = map[string]any{"name": e.Name, "namespace": cmp.Or(e.Namespace, "default"), "address": e.Address, "port": e.Port}
		if e.Labels != nil {
			objects[i]["labels"] = e.Labels
		}
		maps.Copy(objects[i], e.Rest)
	}
	data, err := json.MarshalIndent(map[string]any{"endpoints": objects}, "", "  ")
	return append(data, '\n'), err
}
