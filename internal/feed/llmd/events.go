package llmd

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/internal/feed"
)

const (
	// DefaultSocketPort is the picker's default for socketPort. It subscribes at that plus an entry's rankIndex.
	DefaultSocketPort = 5557
	// forgetTime is how long llm-d gets to read a file without a boot, and so to drop that boot's blocks. It keeps
	// them if one file replaces the entry, even with another name.
	forgetTime = time.Second
)

// rankIndex leads llm-d to the worker's KV events. The problems say why it will miss some or all of them.
func (r *router) rankIndex(w feed.Worker, address string) (index int, problems []error) {
	if w.Spec == nil {
		return r.written[bootOf(w)].RankIndex, nil
	}
	if !r.followsEvents(w) {
		return 0, nil
	}
	warn := func(format string, args ...any) {
		problems = append(problems, fmt.Errorf("llm-d will miss KV events of engine %s, as %s", w.Name(), fmt.Sprintf(format, args...)))
	}
	source := w.Spec.KVEvents[0]
	at := source.Address()
	if parts := strings.Split(source.Topic, "@"); len(parts) != 3 || parts[0] != "kv" || parts[2] != w.Spec.Model.Name {
		warn("their topic is %.100q: set it in --kv-events-config to %q", source.Topic, "kv@engine@"+w.Spec.Model.Name)
	}
	if len(w.Spec.KVEvents) > 1 || len(w.Boots) > 1 {
		warn("it subscribes to one DP rank of an endpoint: give each rank an HTTP port of its own")
	}
	if ip, err := netip.ParseAddr(at.Host); err == nil && ip.Unmap().String() != address {
		warn("they are at %s, and it subscribes at %s: set their endpoint to tcp://*:PORT", at.Host, address)
	}
	if at.Port < r.SocketPort {
		warn("their port %d is below %d: lower both the picker's socketPort and --events-port", at.Port, r.SocketPort)
	}
	return max(at.Port-r.SocketPort, 0), problems
}

func (r *router) followsEvents(w feed.Worker) bool {
	return r.SocketPort > 0 && w.Spec != nil && len(w.Spec.KVEvents) > 0
}

// departure is an entry's removal, which llm-d may not have read yet.
type departure struct {
	boot boot
	at   time.Time
}

// placesOf returns the two keys by which llm-d may take an entry for an earlier one.
func placesOf(e entry) [2]string { return [2]string{e.identity(), e.hostPort()} }

func (e entry) boot() boot { return bootOf(e.listed().Worker) }

// withholdSuccessors leaves out the entries that publish KV events, and take a place that another boot has or has just left.
func (r *router) withholdSuccessors(wanted, before []entry) []entry {
	maps.DeleteFunc(r.departures, func(_ string, d departure) bool { return time.Since(d.at) >= forgetTime })
	holders := map[string]boot{}
	for place, d := range r.departures {
		holders[place] = d.boot
	}
	for _, e := range before {
		for _, place := range placesOf(e) {
			holders[place] = e.boot()
		}
	}
	short := map[string]bool{}
	wanted = slices.DeleteFunc(wanted, func(e entry) bool {
		places := placesOf(e)
		succeeds := e.hasEvents && slices.ContainsFunc(places[:], func(place string) bool {
			holder, held := holders[place]
			return held && holder != e.boot()
		})
		if pool := e.Labels[labelPool]; succeeds && pool != "" {
			short[pool] = true
		}
		return succeeds
	})
	// llm-d would pair a pool's decoders with any prefill while they have none.
	for _, e := range wanted {
		if feed.RoleOf(roles, e.Labels[labelRole]).Produces() {
			delete(short, e.Labels[labelPool])
		}
	}
	return slices.DeleteFunc(wanted, func(e entry) bool { return short[e.Labels[labelPool]] })
}

// noteDepartures follows a write, and asks for a step when the places of the entries that it removed are free.
func (r *router) noteDepartures(before, after []entry) {
	stays := map[boot]bool{}
	for _, e := range after {
		stays[e.boot()] = true
	}
	gone := slices.DeleteFunc(slices.Clone(before), func(e entry) bool { return stays[e.boot()] })
	for _, e := range gone {
		for _, place := range placesOf(e) {
			r.departures[place] = departure{e.boot(), time.Now()}
		}
	}
	if len(gone) > 0 && r.wake != nil {
		time.AfterFunc(forgetTime, r.wake)
	}
}

// Notify implements feed.Notifier.
func (r *router) Notify(wake func()) { r.wake = wake }
