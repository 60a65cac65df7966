package engine

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// ExportFormat is the version of Export that this code reads and writes.
const ExportFormat = 1

// RetiredIDBytes is the length of each digest in an ExportedEngine's Retired.
const RetiredIDBytes = 8

// Export is what a registry cannot learn again from running workers: drains,
// cordons, evictions and history. It holds no addresses, payloads or leases.
type Export struct {
	// Format is the format of the export.
	Format int `json:"kvregistry_export" jsonschema:"enum=1"`
	// ExportedAt is when the export was made.
	ExportedAt time.Time `json:"exported_at,omitzero"`
	// Epoch names the registry's data. It is new after a wipe.
	Epoch   string           `json:"epoch,omitzero"`
	Cordons []ExportedCordon `json:"cordons"`
	Engines []ExportedEngine `json:"engines"`
}

// ExportedCordon is a cordon with its namespace.
type ExportedCordon struct {
	Namespace string `json:"namespace" schema:"Name"`
	Cordon    Cordon `json:"cordon"`
}

// ExportedEngine is all that is stored of one name.
type ExportedEngine struct {
	Namespace string `json:"namespace" schema:"Name"`
	Name      string `json:"name" schema:"Name"`
	// Spec is that of the current boot.
	Spec Spec `json:"spec"`
	// Provisional says that the spec is only what was known so far.
	Provisional bool   `json:"provisional,omitzero"`
	Drain       *Drain `json:"drain,omitzero"`
	// OwnDrain marks a drain that the engine asked for, and so may lift.
	OwnDrain bool `json:"own_drain,omitzero"`
	// Boots is the history: the current boot, and then earlier ones, newest first.
	Boots []Boot `json:"boots" jsonschema:"minItems=1"`
	// Retired has short digests of earlier boot ids, which may never return.
	Retired []byte `json:"retired,omitempty"`
}

// Imported answers an import. It counts engines and cordons together.
type Imported struct {
	// Changed counts what the import added to or changed.
	Changed int `json:"changed"`
	// Unchanged counts what it left as it was.
	Unchanged int `json:"unchanged"`
	// Notes name what was left out for the sake of a live boot.
	Notes []string `json:"notes"`
}

// ParseExport decodes and normalizes an export. Its errors are CodeInvalid or CodeTooLarge, and name the field.
func ParseExport(data []byte, limits Limits) (*Export, error) {
	x := new(Export)
	err := Unmarshal(data, x, limits)
	// A later format would be refused for its first new field, which says less than its number.
	if x.Format > ExportFormat {
		return nil, Errorf(CodeInvalid, "kvregistry_export is %d, and this kvregistry reads only format %d: use a newer one", x.Format,
			ExportFormat)
	}
	if err == nil {
		err = x.Normalize(limits)
	}
	if err != nil {
		return nil, err
	}
	return x, nil
}

// Normalize checks the whole export, and brings it to canonical form in place.
func (x *Export) Normalize(limits Limits) error {
	if x.Format != ExportFormat {
		return invalid("kvregistry_export", x.Format, "want %d, as `kvregistry export` writes", ExportFormat)
	}
	seen := map[string]bool{}
	once := func(kind, namespace, name string) error {
		what := fmt.Sprintf("%s %s of namespace %s", kind, name, namespace)
		if seen[what] {
			return Errorf(CodeInvalid, "%s is listed twice: remove one", what)
		}
		seen[what] = true
		return nil
	}
	for i := range x.Cordons {
		c := &x.Cordons[i]
		if err := firstError(c.normalize(), once("the cordon of host", c.Namespace, c.Cordon.Host)); err != nil {
			return within(fmt.Sprintf("cordons[%d]", i), err)
		}
	}
	for i := range x.Engines {
		e := &x.Engines[i]
		if err := firstError(e.normalize(limits.WithDefaults()), once("engine", e.Namespace, e.Name)); err != nil {
			return within(fmt.Sprintf("engines[%d]", i), err)
		}
	}
	return nil
}

// within says which entry an error is about.
func within(entry string, err error) error {
	if e, ok := errors.AsType[*Error](err); ok {
		e.Detail = "in " + entry + ", " + e.Detail
	}
	return err
}

func (c *ExportedCordon) normalize() error {
	return firstError(CheckName("namespace", c.Namespace), c.Cordon.normalize())
}

// checkRequested checks why, by whom and when a drain or a cordon was asked for.
func checkRequested(reason, by string, at time.Time) error {
	if at.IsZero() {
		return Errorf(CodeInvalid, "at is absent: want the time of the drain or cordon")
	}
	return firstError(checkReason(reason), checkIdentifier("by", by, MaxReason))
}

func (e *ExportedEngine) normalize(limits Limits) error {
	if err := firstError(CheckName("namespace", e.Namespace), CheckName("name", e.Name), e.Spec.normalize(limits, e.Provisional)); err != nil {
		return err
	}
	if e.Drain != nil {
		if err := checkRequested(e.Drain.Reason, e.Drain.By, e.Drain.At); err != nil {
			return within("drain", err)
		}
	}
	switch {
	case len(e.Boots) == 0:
		return Errorf(CodeInvalid, "boots is empty: want at least the current boot of %s", e.Name)
	case len(e.Retired)%RetiredIDBytes != 0:
		return Errorf(CodeInvalid, "retired has %d bytes: want it as it was exported", len(e.Retired))
	}
	for i := range e.Boots {
		if err := e.Boots[i].normalize(i == 0, limits); err != nil {
			return within(fmt.Sprintf("boots[%d]", i), err)
		}
	}
	return nil
}

func (b *Boot) normalize(current bool, limits Limits) (err error) {
	b.BootID, err = ParseUUID("boot_id", b.BootID)
	if err == nil && b.SupersededBy != "" {
		b.SupersededBy, err = ParseUUID("superseded_by", b.SupersededBy)
	}
	for i := 0; i < len(b.Hosts) && err == nil; i++ {
		b.Hosts[i], err = parseHost("an entry of hosts", b.Hosts[i])
	}
	for i := 0; i < len(b.EngineIDs) && err == nil; i++ {
		err = checkIdentifier("an entry of engine_ids", b.EngineIDs[i], 256)
	}
	slices.Sort(b.Hosts)
	slices.Sort(b.EngineIDs)
	reasons := []string{ReasonExpired, ReasonStopped, ReasonCrashed, ReasonEvicted, ReasonSuperseded}
	if current {
		reasons[len(reasons)-1] = ""
	}
	switch {
	case err != nil:
		return err
	case !slices.Contains(reasons, b.Reason):
		return invalid("reason", b.Reason, "want one of %q", reasons)
	case b.StartedAt.IsZero() || b.EndedAt.IsZero() != (b.Reason == ""):
		return Errorf(CodeInvalid, "want started_at, and ended_at if and only if there is a reason")
	case max(len(b.Hosts), len(b.EngineIDs)) > 2*limits.Workers:
		return OverLimit(CodeTooLarge, LimitWorkers, "there are more hosts or engine_ids than an engine of %d workers has", limits.Workers)
	}
	exit := Exit{Reason: ReasonCrashed, Code: b.ExitCode, Signal: b.Signal}
	return firstError(checkRange("generation", b.Generation, 1, maxExact), checkIdentifier("revision", b.Revision, 256), exit.Check())
}
