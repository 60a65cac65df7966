package feed

import (
	"cmp"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

// reports index what the registry has said, for the fed workers that it does not have as ready.
type reports struct {
	Table
	byName, byEndpoint map[string][]*engine.Summary
}

// index is put off, as most steps have no such worker.
func (r *reports) index() {
	if r.byName != nil {
		return
	}
	r.byName, r.byEndpoint = map[string][]*engine.Summary{}, map[string][]*engine.Summary{}
	for _, e := range slices.Concat(r.Engines, r.Reports) {
		key := engine.CanonicalEndpoint(e.Endpoint)
		r.byName[e.Name], r.byEndpoint[key] = append(r.byName[e.Name], e), append(r.byEndpoint[key], e)
	}
}

// withdrawal says why a boot is out of routing. It is zero if the boot is ready, or if lapsed leases can explain its state.
func withdrawal(e *engine.Summary) departure {
	switch {
	case e.EndedForGood():
		return departure{cause: e.Name + " has ended: " + e.Reason}
	case e.State == engine.Unready && e.Reason == engine.ReasonShuttingDown:
		return departure{cause: e.Name + " is shutting down", serves: true}
	case e.State == engine.Unready:
		return departure{cause: e.Name + " is unready"}
	case e.Drain != nil || e.State == engine.Draining && e.Cordon == nil:
		return departure{cause: e.Name + " is drained", serves: true}
	case e.Cordon != nil:
		return cordoned(e.Name, e.Cordon.Host)
	default:
		return departure{}
	}
}

func cordoned(name, host string) departure {
	return departure{cause: name + " is on the cordoned host " + host, serves: true}
}

// against says why w must leave although it may answer probes. It is zero if nothing does.
func (r *reports) against(w Worker) departure {
	r.index()
	for _, b := range w.Boots {
		fed := &engine.Summary{BootID: b.ID, Generation: b.Generation, State: engine.Ready}
		for _, e := range r.byName[b.Name] {
			switch {
			case e.BootID == b.ID && (r.Settled || e.Generation >= b.Generation || e.EndedForGood()) && withdrawal(e).cause != "":
				return withdrawal(e)
			case e.BootID != b.ID && (!fleet.MayBeDataLoss(fed, e) || r.Settled && e.State != engine.Down):
				return departure{cause: b.Name + " has another boot"}
			}
		}
	}
	for _, e := range r.byEndpoint[w.Key()] {
		if e.Generation > w.Boots.newest() && !e.EndedForGood() && !e.Provisional && !w.Boots.includes(e.BootID) {
			return departure{cause: e.Name + " has its endpoint"}
		}
	}
	// An engine that the registry does not know has no summary to show its cordon.
	hosts := (&engine.Summary{Spec: *cmp.Or(w.Spec, &engine.Spec{Endpoint: w.URL})}).AllHosts()
	for _, c := range r.Cordons {
		if slices.Contains(hosts, c.Host) {
			return cordoned(w.Name(), c.Host)
		}
	}
	return departure{}
}

// complete fills in what a router does not tell of a worker that an earlier feed added.
func (r *reports) complete(w Worker) Worker {
	if w.Spec != nil && w.Connector != "" {
		return w
	}
	r.index()
	for _, e := range r.byName[w.Name()] {
		if e.BootID == w.Boots.firstID() {
			registered := NewWorker(e)
			w.Spec, w.Model, w.Connector, w.Labels = registered.Spec, registered.Model, registered.Connector, registered.Labels
			w.BootstrapPort = registered.BootstrapPort
		}
	}
	return w
}
