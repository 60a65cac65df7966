package engine

import (
	"bytes"
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

const (
	maxLabels     = 64
	maxFeatures   = 64
	maxExtraBytes = 16 << 10
	maxCount      = 1 << 20
)

// normalize brings a spec to the one form in which two of them are compared.
// A provisional one may lack its role and its model's name.
func (s *Spec) normalize(limits Limits, provisional bool) (err error) {
	if s.Role != "" || !provisional {
		s.Role, err = ParseRole("role", string(s.Role))
		if err != nil {
			return err
		}
	}
	given := string(s.Connector)
	s.Connector = cmp.Or(Connector(strings.ToLower(strings.TrimSpace(given))), Generic)
	if !slices.Contains(Connectors(), s.Connector) {
		return invalid("connector", given, "want one of %v", Connectors())
	}
	s.Endpoint = strings.TrimSpace(s.Endpoint)
	if s.Endpoint != "" {
		if err := checkEndpoint(s.Endpoint); err != nil {
			return err
		}
	}
	if b := s.Bootstrap; b != nil {
		b.Host, err = parseHost("bootstrap.host", b.Host)
		if err != nil {
			return err
		}
		if err := checkRange("bootstrap.port", b.Port, 1, maxPort); err != nil {
			return err
		}
	}
	return firstError(
		s.checkModel(provisional), s.normalizeParallel(limits), s.normalizeLabels(),
		s.normalizeKVEvents(), s.normalizeFeatures(), s.normalizeExtra(),
	)
}

func (s *Spec) checkModel(provisional bool) error {
	if strings.TrimSpace(s.Model.Name) == "" && !provisional {
		return invalid("model.name", s.Model.Name, "it is required")
	}
	return firstError(
		checkIdentifier("model.name", s.Model.Name, 1024),
		checkIdentifier("model.revision", s.Model.Revision, 256),
		checkRange("model.layers", s.Model.Layers, 0, maxCount),
		checkRange("model.kv_heads", s.Model.KVHeads, 0, maxCount),
		checkIdentifier("model.weights", s.Model.Weights, 256),
		checkRange("model.context_length", s.Model.ContextLength, 0, math.MaxInt32),
		checkIdentifier("kv.dtype", s.KV.DType, 64),
		checkRange("kv.block_size", s.KV.BlockSize, 0, maxCount),
		checkIdentifier("kv.layout", s.KV.Layout, 64),
		checkIdentifier("kv.hash", s.KV.Hash, 256),
		checkIdentifier("kv.fabric", s.KV.Fabric, 256),
		checkIdentifier("kv.dtype_setting", s.KV.DTypeSetting, 64),
		checkIdentifier("kv.transfer_backend", s.KV.TransferBackend, 64),
		checkIdentifier("kv.engine_version", s.KV.EngineVersion, 256),
		checkIdentifier("kv.model_path", s.KV.ModelPath, 1024),
		checkIdentifier("kv.model_dtype", s.KV.ModelDType, 64),
		checkIdentifier("kv.attention_backend", s.KV.AttentionBackend, 256),
		checkIdentifier("kv.draft", s.KV.Draft, 64),
		checkIdentifier("kv.draft_model", s.KV.DraftModel, 1024),
		checkIdentifier("kv.sliding_window_dtype", s.KV.SlidingWindowDType, 64),
		checkIdentifier("kv.transfer_mode", s.KV.TransferMode, 64),
	)
}

func (p Parallel) checkSizes() error {
	return firstError(
		checkRange("parallel.dp", p.DP, 1, maxCount),
		checkRange("parallel.pp", p.PP, 1, maxCount),
		checkRange("parallel.tp", p.TP, 1, maxCount),
		checkRange("parallel.pcp", p.PCP, 1, maxCount),
		checkRange("parallel.dcp", p.DCP, 1, maxCount),
	)
}

func (s *Spec) normalizeParallel(limits Limits) error {
	s.Parallel = s.Parallel.WithDefaults()
	p := &s.Parallel
	if err := firstError(p.checkSizes(), checkRange("parallel.dp_offset", p.DPOffset, 0, maxCount)); err != nil {
		return err
	}
	// The two partial products are checked first, so that the whole product cannot overflow.
	if p.DP*p.PP > limits.Workers || p.TP*p.PCP > limits.Workers || p.Size() > limits.Workers {
		return OverLimit(CodeTooLarge, LimitWorkers,
			"parallel is dp %d x pp %d x tp %d x pcp %d, over the limit of %d workers an engine",
			p.DP, p.PP, p.TP, p.PCP, limits.Workers)
	}
	if p.TP*p.PCP%p.DCP != 0 {
		return invalid("parallel.dcp", p.DCP, "it must divide tp x pcp, which is %d", p.TP*p.PCP)
	}
	if p.DPOffset != 0 && s.Connector == SGLang {
		return invalid("parallel.dp_offset", p.DPOffset, "an sglang engine registers all its DP ranks under one name")
	}
	if s.Model.Layers > 0 && p.PP > s.Model.Layers {
		return invalid("parallel.pp", p.PP, "model.layers is only %d", s.Model.Layers)
	}
	if len(p.PPLayers) == 0 {
		p.PPLayers = nil
		return nil
	}
	if len(p.PPLayers) != p.PP {
		return Errorf(CodeInvalid, "parallel.pp_layers has %d entries: want one per stage, and parallel.pp is %d", len(p.PPLayers), p.PP)
	}
	total := 0
	for _, n := range p.PPLayers {
		if err := checkRange("an entry of parallel.pp_layers", n, 1, maxCount); err != nil {
			return err
		}
		total += n
	}
	if s.Model.Layers > 0 && total != s.Model.Layers {
		return invalid("the sum of parallel.pp_layers", total, "model.layers is %d", s.Model.Layers)
	}
	return nil
}

func (s *Spec) normalizeLabels() error {
	if len(s.Labels) == 0 {
		s.Labels = nil
	}
	if len(s.Labels) > maxLabels {
		return Errorf(CodeInvalid, "labels has %d entries: want at most %d", len(s.Labels), maxLabels)
	}
	for key, value := range s.Labels {
		if key == "" || strings.Contains(key, "=") {
			return invalid("a key of labels", key, "want a non-empty key without '=', which filters use")
		}
		if err := firstError(checkIdentifier("a key of labels", key, 317), checkLength("labels."+key, value, 1024)); err != nil {
			return err
		}
	}
	return nil
}

func (s *Spec) normalizeFeatures() error {
	if len(s.Features) > maxFeatures {
		return Errorf(CodeInvalid, "features has %d entries: want at most %d", len(s.Features), maxFeatures)
	}
	var features []string
	for _, f := range s.Features {
		if err := CheckName("an entry of features", f); err != nil {
			return err
		}
		features = append(features, strings.ToLower(f))
	}
	slices.Sort(features)
	s.Features = slices.Compact(features)
	return nil
}

// normalizeExtra sorts the keys, and leaves numbers as they were written.
func (s *Spec) normalizeExtra() error {
	extra := jsontext.Value(bytes.Clone(s.Extra))
	if len(extra) == 0 || extra.Kind() == 'n' {
		s.Extra = nil
		return nil
	}
	if err := extra.Format(jsontext.ReorderRawObjects(true)); err != nil || extra.Kind() != '{' {
		return invalid("extra", string(s.Extra), "want a JSON object")
	}
	if len(extra) > maxExtraBytes {
		return Errorf(CodeTooLarge,
			"extra has %d bytes, over the limit of %d; large data belongs in a worker's payload",
			len(extra), maxExtraBytes)
	}
	s.Extra = []byte(extra)
	if len(extra) == len("{}") {
		s.Extra = nil
	}
	return nil
}
