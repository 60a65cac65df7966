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
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// spareLeases is how many leases an engine may have that hold no rank, as agents' do.
const spareLeases = 1024

// check returns why the registration cannot stand, or what its lease holds now.
func (p *pendingRegistration) check(s *view.EtcdState, e *view.Entry) (old *store.LeaseRecord, err error) {
	if err := p.checkBoot(e.Boot); err != nil {
		return nil, err
	}
	old, _ = s.Lease(p.lease.ID)
	if old != nil && (old.Ref() != e.Ref || old.BootID != p.reg.BootID) {
		return nil, engine.Errorf(engine.CodeInvalid, "lease is in use for boot %s of %s: generate a new lease for each process and each boot", old.BootID, old.Name)
	}
	if p.outdated(old) {
		return old, nil
	}
	if err := p.checkRanks(s, e.Boot); err != nil {
		return nil, err
	}
	return old, p.checkQuotas(s, e, old)
}

// checkBoot refuses a boot that has ended or been replaced, or whose fixed spec has changed.
func (p *pendingRegistration) checkBoot(b *view.Boot) error {
	reg := p.reg
	switch {
	case b == nil:
	case b.Summary.BootID != reg.BootID:
		if isRetired(b.Record, reg.BootID) || reg.Generation != 0 && reg.Generation <= b.Summary.Generation {
			return superseded(b, reg.BootID)
		}
	case b.Summary.EndedForGood():
		return down(b)
	case reg.Provisional || b.Record.Provisional:
	case !reflect.DeepEqual(&b.Record.Spec, &reg.Spec):
		if stored, sent := store.Marshal(&b.Record.Spec), store.Marshal(&reg.Spec); !bytes.Equal(stored, sent) {
			return engine.Errorf(engine.CodeSpecConflict, "boot %s of %s has another spec: %s. Every process of a boot sends the same spec; a changed engine needs a new boot_id",
				reg.BootID, b.Summary.Name, strings.Join(differences("", stored, sent), "; "))
		}
	}
	return nil
}

// checkRanks refuses a rank that another live process of the same boot holds.
func (p *pendingRegistration) checkRanks(s *view.EtcdState, b *view.Boot) error {
	if b == nil || b.Summary.BootID != p.reg.BootID {
		return nil
	}
	for _, mine := range p.lease.Workers {
		holder := b.Worker(mine.Rank)
		if holder == nil || holder.Lease.ID == p.lease.ID {
			continue
		}
		if _, live := s.Lease(holder.Lease.ID); live {
			return engine.Errorf(engine.CodeRankConflict, "rank %v of %s is held by a live process on %s, and claimed by one on %s: fix the ranks, or try again within %d s, when a dead holder's lease has lapsed",
				mine.Rank, b.Summary.Name, holder.Host, mine.Host, holder.Lease.TTL)
		}
	}
	return nil
}

// checkQuotas judges by the view, so writes in flight can overshoot a little.
func (p *pendingRegistration) checkQuotas(s *view.EtcdState, e *view.Entry, old *store.LeaseRecord) error {
	opts, b := p.opts, e.Boot
	var used, freed int64
	switch {
	case e.Space == nil && len(s.Namespaces) >= opts.MaxNamespaces:
		return engine.Errorf(engine.CodeRateLimited, "the registry has its limit of %d namespaces (--max-namespaces): use an existing one, or raise the limit", opts.MaxNamespaces)
	case e.Space == nil:
	case (b == nil || b.Summary.State == engine.Down) && e.Space.Live() >= opts.MaxEngines:
		return engine.Errorf(engine.CodeRateLimited, "namespace %s has its limit of %d engines (--max-engines): stop one, or raise the limit", e.Namespace, opts.MaxEngines)
	default:
		used = e.Space.Bytes
	}
	switch {
	case old != nil:
		freed = old.Bytes()
	case b != nil && b.Summary.BootID != p.reg.BootID:
		for l := range e.CurrentLeases {
			freed += l.Bytes()
		}
	case b != nil && b.Leases >= b.Summary.Parallel.Size()+spareLeases:
		return engine.Errorf(engine.CodeRateLimited, "%s has %d leases, the most for its number of ranks: renew a lease instead of making new ones", e.Name, b.Leases)
	}
	if sent := p.lease.Bytes(); sent > freed && used-freed+sent > opts.MaxBytes {
		return engine.Errorf(engine.CodeTooLarge, "namespace %s holds %d bytes of worker data, and %d more is over its limit of %d (--max-bytes)", e.Namespace, used, sent-freed, opts.MaxBytes)
	}
	return nil
}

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
	for _, key := range view.Distinct(slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))) {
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
