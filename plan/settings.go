package plan

import (
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// featureSkipCompatHash is NIXL's enforce_handshake_compat set to false, on the side that handshakes.
const featureSkipCompatHash = "skip_compat_hash"

// A setting is a field that a handshake compares, with the form in which it is compared.
type setting struct {
	field              string
	producer, consumer string
	canonical          func(string) string
}

func (s setting) differs() bool { return differ(s.canonical(s.producer), s.canonical(s.consumer)) }

func (s setting) given() bool { return s.canonical(s.producer) != "" && s.canonical(s.consumer) != "" }

func asWritten(text string) string { return text }

func (p *pair) usesNIXL() bool { return p.name == engine.NIXL || p.name == engine.NIXLPush }

func (p *pair) skipsHash() bool {
	handshaker := p.consumer
	if p.name == engine.NIXLPush {
		handshaker = p.producer
	}
	return p.usesNIXL() && slices.Contains(handshaker.Features, featureSkipCompatHash)
}

// settings lists what this connector's handshake compares besides sizes and layouts.
func (p *pair) settings() []setting {
	a, b := &p.producer.KV, &p.consumer.KV
	dtype := setting{"kv.dtype_setting", a.DTypeSetting, b.DTypeSetting, asWritten}
	draft := setting{"kv.draft", a.Draft, b.Draft, strings.ToLower}
	switch {
	case p.name == engine.SGLang:
		return []setting{dtype, {"kv.transfer_backend", a.TransferBackend, b.TransferBackend, asWritten}, draft}
	case !p.usesNIXL() || p.skipsHash() || a.Hash != "" && a.Hash == b.Hash:
		return nil
	}
	return []setting{
		dtype,
		{"kv.engine_version", a.EngineVersion, b.EngineVersion, asWritten},
		{"kv.model_path", a.ModelPath, b.ModelPath, asWritten},
		{"kv.model_dtype", a.ModelDType, b.ModelDType, engine.CanonicalDType},
		{"kv.attention_backend", a.AttentionBackend, b.AttentionBackend, strings.ToLower},
		draft,
	}
}

func (p *pair) checkSettings() {
	settings := p.settings()
	for _, s := range settings {
		if s.differs() {
			p.refuseField(KVMismatch, s.field, s.producer, s.consumer, "%s's handshake needs them equal", p.name)
		}
	}
	a, b := &p.producer.KV, &p.consumer.KV
	if len(settings) == 0 || p.onlyKnown || a.DTypeSetting != "" || b.DTypeSetting != "" || a.DType == b.DType {
		return
	}
	// The engine's flag takes both spellings, so kv.dtype may well be the text that it compares.
	spellings := []string{"fp8", "fp8_e4m3"}
	if p.name == engine.SGLang {
		spellings = []string{"bf16", "bfloat16"}
	}
	if slices.Contains(spellings, a.DType) && slices.Contains(spellings, b.DType) {
		p.refuseField(KVMismatch, "kv.dtype", a.DType, b.DType, "%s compares --kv-cache-dtype as text, so spell it alike or give kv.dtype_setting", p.name)
	}
}
