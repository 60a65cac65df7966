package engine

import "fmt"

// The bounds of a lease's Unreachable list.
const (
	MaxUnreachable = 16
	// MaxUnreachableDetail is in bytes.
	MaxUnreachableDetail = 256
)

// Unreachable is a ready peer that an engine has repeatedly failed to connect to.
type Unreachable struct {
	// Name is the peer's.
	Name string `json:"name" schema:"Name"`
	// BootID is the peer's boot. The entry says nothing of its successor.
	BootID string `json:"boot_id" schema:"UUID"`
	// Detail says what failed.
	Detail string `json:"detail,omitzero" jsonschema:"maxLength=256"`
}

// Normalize checks the entry, and makes its boot id canonical.
func (u *Unreachable) Normalize() (err error) {
	u.BootID, err = ParseUUID("boot_id", u.BootID)
	return firstError(CheckName("name", u.Name), err, checkLength("detail", u.Detail, MaxUnreachableDetail))
}

func normalizeUnreachable(peers []Unreachable) error {
	if len(peers) > MaxUnreachable {
		return Errorf(CodeInvalid, "unreachable has %d entries: want at most %d", len(peers), MaxUnreachable)
	}
	for i := range peers {
		if err := peers[i].Normalize(); err != nil {
			return within(fmt.Sprintf("unreachable[%d]", i), err)
		}
	}
	return nil
}
