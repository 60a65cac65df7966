package plan

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// featureSkipCompatHash is NIXL's enforce_handshake_compat set to false, on the side that handshakes.
const featureSkipCompatHash = "skip_compat_hash"

func (p *pair) usesNIXL() bool { return p.name == engine.NIXL || p.name == engine.NIXLPush }

func (p *pair) skipsHash() bool {
	handshaker := p.consumer
	if p.name == engine.NIXLPush {
		handshaker = p.producer
	}
	return p.usesNIXL() && slices.Contains(handshaker.Features, featureSkipCompatHash)
}

// comparesSettings reports whether the fields that belong to a connector's handshake count for this pair.
func (p *pair) comparesSettings() bool {
	sameHash := p.producer.KV.Hash != "" && p.producer.KV.Hash == p.consumer.KV.Hash
	return p.sameConnector() && !p.skipsHash() && (!p.usesNIXL() || !sameHash)
}

// compares reports whether the field must be equal for this pair.
func (p *pair) compares(f *Field) bool {
	switch {
	case f.Name == "kv.hash":
		return !p.skipsHash()
	case f.Connectors == nil:
		return f.Equal
	}
	return slices.Contains(f.Connectors, p.name) && p.comparesSettings()
}

func (p *pair) checkFields() {
	for i := range fields {
		f := &fields[i]
		if !p.compares(f) {
			continue
		}
		switch values, differs := f.difference(p.producer, p.consumer); {
		case !differs:
		case f.Connectors == nil:
			p.fail(f.code(), values, mustBeEqual)
		default:
			p.fail(f.code(), values, "%s's handshake needs them equal", p.name)
		}
	}
}

// checkDTypeSpelling doubts two spellings that the engine's flag takes, as kv.dtype may be the text that it compares.
func (p *pair) checkDTypeSpelling() {
	a, b := &p.producer.KV, &p.consumer.KV
	if !slices.Contains(byNIXLAndSG, p.name) || !p.comparesSettings() || a.DTypeSetting != "" || b.DTypeSetting != "" {
		return
	}
	spellings := []string{"fp8", "fp8_e4m3"}
	if p.name == engine.SGLang {
		spellings = []string{"bf16", "bfloat16"}
	}
	if a.DType != b.DType && slices.Contains(spellings, a.DType) && slices.Contains(spellings, b.DType) {
		p.doubt(KVMismatch, subject{"kv.dtype", a.DType, b.DType},
			"%s compares --kv-cache-dtype as text, so spell it alike or give kv.dtype_setting", p.name)
	}
}
