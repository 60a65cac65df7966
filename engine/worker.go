package engine

import (
	"bytes"
	"errors"
	"strconv"
)

// Worker is one rank of a boot, with all that a peer needs to reach its memory.
type Worker struct {
	Rank  Rank           `json:"rank"`
	Host  string         `json:"host" schema:"Host"`
	Ports map[string]int `json:"ports" schema:"Ports"`
	// EngineID is the id that the engine itself uses for this DP rank.
	// Connectors cache by it, so it should be new at each boot.
	EngineID string `json:"engine_id,omitzero" jsonschema:"maxLength=256"`
	// KVBaseAddrs are the base addresses of the worker's KV regions.
	KVBaseAddrs []Address `json:"kv_base_addrs,omitempty"`
	// BlockLens give the bytes in a block of each region.
	BlockLens []int64 `json:"block_lens,omitempty" jsonschema:"minimum=0,maximum=9007199254740991"`
	// Payload is opaque to the registry, such as a NIXL agent's metadata.
	Payload []byte `json:"payload,omitempty"`
	// MemoryEpoch is raised when memory is registered again, so that the
	// boot's version changes even at the same addresses.
	MemoryEpoch int64 `json:"memory_epoch,omitzero" jsonschema:"minimum=0,maximum=9007199254740991"`
}

// Address is a memory address. It is written as a "0x" string, because many
// JSON readers round integers above 2^53.
type Address uint64

func (a Address) String() string { return "0x" + strconv.FormatUint(uint64(a), 16) }

// AppendText appends the lower-case "0x" form.
func (a Address) AppendText(b []byte) ([]byte, error) {
	return strconv.AppendUint(append(b, "0x"...), uint64(a), 16), nil
}

// MarshalText returns the lower-case "0x" form.
func (a Address) MarshalText() ([]byte, error) { return a.AppendText(nil) }

// UnmarshalJSON takes an integer, a decimal string or a "0x" string. It refuses
// fractions and exponents, which mean that the sender has already rounded.
func (a *Address) UnmarshalJSON(b []byte) error {
	b = unquote(b)
	base := 10
	if len(b) > 2 && b[0] == '0' && b[1]|0x20 == 'x' {
		b, base = b[2:], 16
	}
	n, err := strconv.ParseUint(string(b), base, 64)
	if err != nil {
		return errors.New(`want an exact uint64: an integer, a decimal string or a hex string such as "0x7f3a00000000"`)
	}
	*a = Address(n)
	return nil
}

// unquote strips the quotes and padding of a number that was sent as a string.
func unquote(b []byte) []byte {
	if len(b) >= 2 && b[0] == '"' {
		return bytes.TrimSpace(b[1 : len(b)-1])
	}
	return b
}
