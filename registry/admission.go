package registry

import (
	"bytes"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/kvregistry/kvregistry/engine"
)

// check returns why the registration cannot stand, or what its lease holds now.
func (a *application) check(v *view, e *entry) (old *holding, err error) {
	reg, b := a.reg, e.boot
	same := b != nil && b.Summary.BootID == reg.BootID
	switch {
	case same && b.record.Boot.Reason != "":
		return nil, down(b)
	case same && reflect.DeepEqual(&b.record.Spec, &reg.Spec):
	case same:
		if stored, sent := marshal(&b.record.Spec), marshal(&reg.Spec); !bytes.Equal(stored, sent) {
			return nil, engine.Errorf(engine.CodeSpecConflict, "boot %s of %s has another spec: %s. Every process of a boot sends the same spec; a changed engine needs a new boot_id",
				reg.BootID, e.name, strings.Join(differences("", stored, sent), "; "))
		}
	case b != nil && (b.record.retired(reg.BootID) || reg.Generation != 0 && reg.Generation <= b.Summary.Generation):
		return nil, superseded(b, reg.BootID)
	}
	old, _ = v.held(a.holding.id)
	if old != nil && (old.ref() != a.at || old.BootID != reg.BootID) {
		return nil, engine.Errorf(engine.CodeInvalid, "lease is in use for boot %s of %s: generate a new lease for each process and each boot", old.BootID, old.Name)
	}
	if a.outdated(old) {
		return old, nil
	}
	if same {
		for i := range a.holding.Members {
			mine := &a.holding.Members[i]
			if m := b.member(mine.Rank); m != nil && m.holding.id != a.holding.id && !m.holding.lapsed {
				return nil, engine.Errorf(engine.CodeRankConflict, "rank %v of %s is held by a live process on %s, and claimed by one on %s: fix the ranks, or try again within %d s, when a dead holder's lease has lapsed",
					mine.Rank, e.name, m.Host, mine.Host, m.holding.TTL)
			}
		}
	}
	return old, a.checkQuotas(v, e, old)
}

// checkQuotas judges by the view, so writes in flight can overshoot a little.
func (a *application) checkQuotas(v *view, e *entry, old *holding) error {
	opts := &a.opts
	var used, freed int64
	if s := e.space; s != nil {
		if used = s.bytes; (e.boot == nil || e.boot.Summary.State == engine.Down) && s.live() >= opts.Engines {
			return engine.Errorf(engine.CodeRateLimited, "namespace %s has its limit of %d engines (--max-engines): stop one, or raise the limit", e.namespace, opts.Engines)
		}
	} else if len(v.spaces) >= opts.Namespaces {
		return engine.Errorf(engine.CodeRateLimited, "the registry has its limit of %d namespaces (--max-namespaces): use an existing one, or raise the limit", opts.Namespaces)
	}
	if old != nil {
		freed = old.bytes()
	} else if e.boot != nil && e.boot.Summary.BootID != a.reg.BootID {
		for h := range e.current {
			freed += h.bytes()
		}
	} else if e.boot != nil && e.boot.leases >= e.boot.Summary.Parallel.Size()+spareLeases {
		return engine.Errorf(engine.CodeRateLimited, "%s has %d leases, the most for its number of ranks: renew a lease instead of making new ones", e.name, e.boot.leases)
	}
	if sent := a.holding.bytes(); sent > freed && used-freed+sent > opts.Bytes {
		return engine.Errorf(engine.CodeTooLarge, "namespace %s holds %d bytes of worker data, and %d more is over its limit of %d (--max-bytes)", e.namespace, used, sent-freed, opts.Bytes)
	}
	return nil
}

// spareLeases is how many leases an engine may have that hold no rank, as agents' do.
const spareLeases = 1024

// differences names each field in which two JSON values differ, with both values.
func differences(field string, stored, sent jsontext.Value) []string {
	if bytes.Equal(stored, sent) {
		return nil
	}
	var a, b map[string]jsontext.Value
	if len(stored) > 0 && json.Unmarshal(stored, &a) != nil || len(sent) > 0 && json.Unmarshal(sent, &b) != nil {
		return []string{fmt.Sprintf("%s is %s, not %s", field[1:], show(stored), show(sent))}
	}
	var found []string
	for _, key := range distinct(slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))) {
		found = append(found, differences(field+"."+key, a[key], b[key])...)
	}
	return found
}

func show(v jsontext.Value) string {
	if len(v) == 0 {
		return "absent"
	}
	return fmt.Sprintf("%.200s", string(v))
}
