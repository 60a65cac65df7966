// Package llmd feeds llm-d's endpoint picker, through the file of its file-discovery plugin.
package llmd

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
)

// Options configure the discovery file.
type Options struct {
	Path string
	// Namespace is given to every entry.
	Namespace string
	// Owner marks this feed's entries. Any others are kept.
	Owner string
	// SocketPort is the picker's socketPort. With 0, the engines' KV events are ignored.
	SocketPort int
	Log        *slog.Logger
}

type router struct {
	Options
	file  *file
	hosts *hosts
	// written has our entries as List last found them, and firstRanks is from the last Check.
	written    map[boot]entry
	firstRanks map[server]int
	// departures is by placesOf.
	departures map[string]departure
	wake       func()
}

// New returns a Router that writes llm-d's discovery file. It refuses a file that holds something else.
func New(o Options) (feed.Router, error) {
	if info, err := os.Stat(filepath.Dir(o.Path)); o.Path == "" || err != nil || !info.IsDir() {
		return nil, fmt.Errorf("the discovery file is %q: want a file in a directory that exists", o.Path)
	}
	r := &router{Options: o, file: &file{path: o.Path}, hosts: newHosts(net.DefaultResolver.LookupNetIP), departures: map[string]departure{}}
	if _, _, err := r.file.read(); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *router) Close() { r.hosts.close() }

// List takes llm-d to be set up as the manual says. The file cannot show whether it obeys the pool label.
func (r *router) List(context.Context) (feed.Listing, error) {
	entries, _, err := r.file.read()
	listing := feed.Listing{Traits: feed.Traits{
		MixesModels: true, PairsBoth: true, ObeysLabels: true, PairsLoneDecoders: true, Atomic: true,
	}}
	r.written = map[boot]entry{}
	for _, e := range entries {
		w := e.listed()
		listing.Workers = append(listing.Workers, w)
		if w.Owner.Name == r.Owner {
			r.written[bootOf(w.Worker)] = e
		}
	}
	return listing, err
}

// Check also resolves the names of held engines, so that they are ready for a switch.
func (r *router) Check(ctx context.Context, engines []*engine.Summary) map[string]error {
	r.firstRanks = firstRanks(engines, r.written)
	refused := map[string]error{}
	for _, e := range engines {
		if _, _, err := r.locate(ctx, feed.NewWorker(e)); err != nil {
			refused[e.Name] = err
		}
	}
	return refused
}

// locate returns where llm-d must send the worker's requests.
func (r *router) locate(ctx context.Context, w feed.Worker) (address, port string, err error) {
	port, err = portOf(w, r.firstRanks)
	if err != nil {
		return "", "", err
	}
	address, err = r.hosts.address(ctx, bootOf(w), r.written[bootOf(w)].Address)
	return address, port, err
}

func (r *router) Apply(ctx context.Context, changes feed.Changes) (problems []error) {
	unlock, err := r.file.lock(ctx)
	switch {
	case err == nil:
		defer unlock()
	case ctx.Err() != nil:
		return nil
	default:
		// A frozen feed must not stop the others. An update that is then lost is made again at the next check.
		problems = append(problems, fmt.Errorf("writing %s without its directory's lock: %w", r.Path, err))
	}
	entries, sound, err := r.file.read()
	if err != nil {
		return []error{err}
	}
	before, others := r.split(entries)
	wanted, incomplete := r.entries(ctx, slices.Concat(changes.Keep, changes.Relabel, changes.Add))
	after, leftOut := admit(r.withholdSuccessors(wanted, before), before, others)
	problems = slices.Concat(problems, incomplete, leftOut)
	// Only our own entries are compared, or feeds that share the file would undo each other's order for ever.
	if sound && slices.EqualFunc(before, after, entry.equal) {
		return problems
	}
	if err := r.file.write(slices.Concat(others, after)); err != nil {
		return append(problems, fmt.Errorf("writing %s: %w", r.Path, err))
	}
	r.noteDepartures(before, after)
	r.Log.Info("wrote the discovery file", "path", r.Path, "endpoints", len(others)+len(after))
	return problems
}

// split returns our entries by name, and the others in the file's order.
func (r *router) split(entries []entry) (ours, others []entry) {
	for _, e := range entries {
		if e.owner() == r.Owner {
			ours = append(ours, e)
		} else {
			others = append(others, e)
		}
	}
	slices.SortStableFunc(ours, byName)
	return ours, others
}

func byName(a, b entry) int { return strings.Compare(a.Name, b.Name) }

func (r *router) entries(ctx context.Context, workers []feed.Worker) (entries []entry, problems []error) {
	defer r.hosts.forgetUnused()
	for _, w := range workers {
		address, port, err := r.locate(ctx, w)
		if err != nil {
			if !errors.Is(err, feed.ErrPending) {
				problems = append(problems, feed.LeftOut(w.Name(), w.URL, err.Error()))
			}
			continue
		}
		labels, dropped := labelsOf(w, r.Owner)
		rankIndex, missed := r.rankIndex(w, address)
		problems = append(problems, missed...)
		entries = append(entries, entry{
			Name: w.Name(), Namespace: r.Namespace, Address: address, Port: port, Labels: labels,
			RankIndex: rankIndex, hasEvents: r.followsEvents(w),
		})
		if len(dropped) > 0 {
			const format = "engine %s goes without its labels %q: an entry takes %d bytes of them"
			problems = append(problems, fmt.Errorf(format, w.Name(), dropped, maxLabelBytes))
		}
	}
	return entries, problems
}

// admit returns, by name, the wanted entries that the file can take. Those already in
// it go first, so that a newcomer takes no serving engine's address or room.
func admit(wanted, before, others []entry) (admitted []entry, problems []error) {
	addresses := map[string]string{}
	for _, e := range before {
		addresses[e.Name] = e.hostPort()
	}
	var serving, newcomers []entry
	for _, e := range wanted {
		if addresses[e.Name] == e.hostPort() {
			serving = append(serving, e)
		} else {
			newcomers = append(newcomers, e)
		}
	}
	// llm-d would refuse a larger file, and keep its old list with the dead engines in it.
	taken, room := map[string]bool{}, maxFileBytes-len(encode(others))
	for _, e := range others {
		taken[e.identity()], taken[e.hostPort()] = true, true
	}
	for _, e := range slices.Concat(serving, newcomers) {
		size, url := len(e.line())+len(separator), e.Labels[labelEndpoint]
		switch {
		case taken[e.identity()] || taken[e.hostPort()]:
			problems = append(problems, feed.LeftOut(e.Name, url, "the file has another entry with that name or address"))
		case size > room:
			problems = append(problems, feed.LeftOut(e.Name, url, "llm-d reads no file over 1 MiB"))
		default:
			taken[e.identity()], taken[e.hostPort()] = true, true
			admitted, room = append(admitted, e), room-size
		}
	}
	slices.SortFunc(admitted, byName)
	return admitted, problems
}
