package routers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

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

type llmd struct {
	LLMDOptions
	file  llmdFile
	hosts *llmdHosts
}

// NewLLMD returns a Router that writes llm-d's discovery file. It refuses a
// file that holds something else.
func NewLLMD(o LLMDOptions) (Router, error) {
	if info, err := os.Stat(filepath.Dir(o.Path)); o.Path == "" || err != nil || !info.IsDir() {
		return nil, fmt.Errorf("the discovery file is %q: want a file in a directory that exists", o.Path)
	}
	f := &llmd{LLMDOptions: o, file: llmdFile(o.Path), hosts: newLLMDHosts(net.DefaultResolver.LookupNetIP)}
	if _, _, err := f.file.read(); err != nil {
		return nil, err
	}
	return f, nil
}

func (f *llmd) Close() { f.hosts.close() }

func (f *llmd) Recall(context.Context) ([]Target, error) {
	entries, _, err := f.file.read()
	ours, _ := f.split(entries)
	var targets []Target
	for _, e := range ours {
		if t := e.target(); t.Boots != nil {
			targets = append(targets, t)
		}
	}
	return targets, err
}

func (f *llmd) Sync(ctx context.Context, targets []Target) (progress Progress) {
	unlock, err := f.file.lock(ctx)
	switch {
	case err == nil:
		defer unlock()
	case ctx.Err() != nil:
		return progress
	default:
		// A frozen feed must not stop the others. An update that is then lost is made again at the next check.
		progress.Problems = append(progress.Problems, fmt.Errorf("writing %s without its directory's lock: %w", f.Path, err))
	}
	entries, sound, err := f.file.read()
	if err != nil {
		return Progress{Problems: []error{err}}
	}
	before, others := f.split(entries)
	wanted, busy, problems := f.entries(ctx, targets, before)
	after, leftOut := f.admit(wanted, before, others)
	progress.Busy, progress.Problems = busy, slices.Concat(progress.Problems, problems, leftOut)
	// Only our own entries are compared, or feeds that share the file would undo each other's order for ever.
	if sound && slices.EqualFunc(before, after, llmdEntry.equal) {
		return progress
	}
	if err := f.file.write(slices.Concat(others, after)); err != nil {
		progress.Problems = append(progress.Problems, fmt.Errorf("writing %s: %w", f.Path, err))
		return progress
	}
	f.Log.Info("wrote the discovery file", "path", f.Path, "endpoints", len(others)+len(after))
	return progress
}

// split returns our entries by name, and the others in the file's order.
func (f *llmd) split(entries []llmdEntry) (ours, others []llmdEntry) {
	for _, e := range entries {
		if e.Labels[labelOwner] == f.Owner {
			ours = append(ours, e)
		} else {
			others = append(others, e)
		}
	}
	slices.SortStableFunc(ours, byName)
	return ours, others
}

func byName(a, b llmdEntry) int { return strings.Compare(a.Name, b.Name) }

// entries converts the targets. It is busy while a host name has had no answer yet.
func (f *llmd) entries(ctx context.Context, targets []Target, before []llmdEntry) (entries []llmdEntry, busy bool, problems []error) {
	written := map[llmdBoot]string{}
	for _, e := range before {
		written[llmdBootOf(e.target())] = e.Address
	}
	defer f.hosts.forgetUnused()
	for _, t := range targets {
		e, dropped, err := newLLMDEntry(t, f.Namespace, f.Owner)
		if err == nil {
			boot := llmdBootOf(t)
			e.Address, err = f.hosts.address(ctx, boot, written[boot])
		}
		switch {
		case errors.Is(err, errResolving):
			busy = true
		case err != nil:
			problems = append(problems, e.leftOut(err))
		default:
			entries = append(entries, e)
		}
		if len(dropped) > 0 {
			problems = append(problems, fmt.Errorf("engine %s goes without its labels %q: an entry takes %d bytes of them", e.Name, dropped, llmdLabelBytes))
		}
	}
	return entries, busy, problems
}

// admit returns, by name, the wanted entries that the file can take. Those already in
// it go first, so that a newcomer takes no serving engine's address or room.
func (f *llmd) admit(wanted, before, others []llmdEntry) (admitted []llmdEntry, problems []error) {
	addresses := map[string]string{}
	for _, e := range before {
		addresses[e.Name] = e.hostPort()
	}
	var serving, newcomers []llmdEntry
	for _, e := range wanted {
		if addresses[e.Name] == e.hostPort() {
			serving = append(serving, e)
		} else {
			newcomers = append(newcomers, e)
		}
	}
	taken := map[string]bool{}
	for _, e := range others {
		taken[e.identity()], taken[e.hostPort()] = true, true
	}
	for _, e := range slices.Concat(serving, newcomers) {
		if taken[e.identity()] || taken[e.hostPort()] {
			problems = append(problems, e.leftOut(errors.New("the file has another entry with that name or address")))
			continue
		}
		taken[e.identity()], taken[e.hostPort()] = true, true
		admitted = append(admitted, e)
	}
	// llm-d would refuse a larger file, and keep its old list with the dead engines in it.
	if fit := f.file.fit(others, admitted); fit < len(admitted) {
		problems = append(problems, fmt.Errorf("some engines are left out: llm-d reads at most %d bytes", llmdMaxBytes))
		admitted = admitted[:fit]
	}
	slices.SortFunc(admitted, byName)
	return admitted, problems
}

// identity is what llm-d tells entries apart by.
func (e llmdEntry) identity() string { return cmp.Or(e.Namespace, "default") + "/" + e.Name }

func (e llmdEntry) hostPort() string { return e.Address + ":" + e.Port }

func (e llmdEntry) equal(other llmdEntry) bool {
	return e.identity() == other.identity() && e.hostPort() == other.hostPort() && maps.Equal(e.Labels, other.Labels)
}

func (e llmdEntry) leftOut(why error) error {
	return fmt.Errorf("engine %s at %s is left out: %w", e.Name, e.Labels[labelEndpoint], why)
}
