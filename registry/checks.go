package registry

import (
	"bytes"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// century is how far ahead no clock is, and so no generation.
const century = 100 * 365 * 24 * time.Hour

// check returns why the registration cannot stand, or what its lease holds now.
func (p *pendingRegistration) check(s *view.EtcdState, e *view.Entry) (old *store.LeaseRecord, err error) {
	if err := p.checkBoot(e.Boot); err != nil {
		return nil, err
	}
	if err := p.checkGeneration(s, e.Boot); err != nil {
		return nil, err
	}
	if err := p.checkAge(e); err != nil {
		return nil, err
	}
	old, _ = s.Lease(p.lease.ID)
	if old != nil && (old.Ref() != e.Ref || old.BootID != p.reg.BootID) {
		return nil, engine.Errorf(engine.CodeInvalid,
			"lease is in use for boot %s of %s: generate a new lease for each process and each boot", old.BootID, old.Name)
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
			return engine.Errorf(engine.CodeSpecConflict,
				"boot %s of %s has another spec: %s. Every process of a boot sends the same spec; a changed engine needs a new boot_id",
				reg.BootID, b.Summary.Name, strings.Join(differences("", stored, sent), "; "))
		}
	}
	return nil
}

// checkAge keeps a process that reaches the registry late from displacing its own successor.
// The refusal passes with the successor's last lease, so it has the code that clients retry.
func (p *pendingRegistration) checkAge(e *view.Entry) error {
	const clockSkew = 500 * time.Millisecond
	b := e.Boot
	if b == nil || b.Summary.BootID == p.reg.BootID || p.reg.Generation != 0 || p.bornAt.IsZero() {
		return nil
	}
	if older := b.Record.BornAt.Sub(p.bornAt); older > clockSkew && len(e.OtherLeases(p.lease.ID)) > 0 {
		return engine.Errorf(engine.CodeRankConflict,
			"%s is held by the live boot %s, which began %v after boot %s: stop the one that is left over",
			e.Name, b.Summary.BootID, older.Round(100*time.Millisecond), p.reg.BootID)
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
			return engine.Errorf(engine.CodeRankConflict, "rank %v of %s is held by a live process on %s, and claimed by one on %s: "+
				"fix the ranks, or try again within %d s, when a dead holder's lease has lapsed",
				mine.Rank, b.Summary.Name, holder.Host, mine.Host, holder.Lease.TTL)
		}
	}
	return nil
}

// checkGeneration refuses a generation from the future that is likely a caller's own invention.
// A replica whose clock was fast may have given it, so it is believed if the store has
// it, if it displaces no live boot, or if the store may have lost it.
func (p *pendingRegistration) checkGeneration(s *view.EtcdState, b *view.Boot) error {
	ahead := time.UnixMilli(p.reg.Generation).Sub(store.Now())
	switch {
	case ahead <= time.Hour || b != nil && p.reg.Generation <= b.Summary.Generation:
	case ahead < century && (b == nil || b.Summary.State == engine.Down || !s.Health.Settled()):
	default:
		return engine.Errorf(engine.CodeInvalid,
			"generation is %d, over an hour ahead of this server's clock: send the one that the registry gave, or none", p.reg.Generation)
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
