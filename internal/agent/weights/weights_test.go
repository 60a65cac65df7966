package weights_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/internal/agent/weights"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

type tensors = []enginetest.Tensor

const (
	depth = 6
	index = "model.safetensors.index.json"
)

var llama = strings.Fields(`self_attn.q_proj.weight self_attn.k_proj.weight self_attn.v_proj.weight self_attn.o_proj.weight
	mlp.down_proj.weight input_layernorm.weight`)

func layers(prefix string, first, end int, kinds ...string) tensors {
	return enginetest.Layers("base", prefix, first, end, kinds...)
}

func base() tensors { return layers("model.layers", 0, depth, llama...) }

func read(t *testing.T, c weights.Checkpoint, files int, all tensors) weights.Digest {
	t.Helper()
	c.Folder = enginetest.WriteCheckpoint(t, t.TempDir(), files, all)
	d, err := c.Read()
	testkit.Check(t, err)
	return d
}

// tuned changes the part from..to, as fractions of its length, of each tensor whose name has the text.
func tuned(all tensors, text string, from, to float64) tensors {
	all = slices.Clone(all)
	for i, tensor := range all {
		if strings.Contains(tensor.Name, text) {
			all[i].Data = slices.Clone(tensor.Data)
			clear(all[i].Data[int(from*float64(tensor.Bytes)):int(to*float64(tensor.Bytes))])
		}
	}
	return all
}

// Engines of two releases of the agent are compared, so this value may only change with the scheme's number.
func TestTheDigestIsStable(t *testing.T) {
	if got, want := read(t, weights.Checkpoint{}, 1, base()).String(), "s1-bf16-3fdb85a1:ef7b1852d2d60a0f7056e622056e272f"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestCopiesOfTheSameWeightsHaveOneDigest(t *testing.T) {
	want := read(t, weights.Checkpoint{Layers: depth}, 1, base()).String()
	backwards, withDraft := base(), layers("model.layers", 0, depth+1, llama...)
	slices.Reverse(backwards)
	for how, c := range map[string]struct {
		layers, files int
		tensors       tensors
	}{
		"cut into files":         {depth, 5, base()},
		"in another order":       {depth, 2, backwards},
		"without config.json":    {0, 1, base()},
		"under another prefix":   {depth, 1, layers("language_model.model.layers", 0, depth, llama...)},
		"with a draft layer":     {depth, 3, withDraft},
		"with DeepSeek's draft":  {0, 3, append(withDraft, layers("model.layers", depth, depth+1, "eh_proj.weight")...)},
		"with Qwen's draft":      {depth, 1, append(base(), layers("mtp.layers", 0, 1, llama...)...)},
		"with a vision tower":    {0, 1, append(base(), layers("vision_tower.encoder.layers", 0, 2*depth, llama...)...)},
		"with an unknown tower":  {depth, 1, append(base(), layers("eyes.blocks", 0, 2*depth, llama...)...)},
		"with buffers":           {depth, 1, append(base(), layers("model.layers", 0, depth, "attn.bias", "self_attn.rotary_emb.inv_freq")...)},
		"with a head of its own": {depth, 1, append(base(), enginetest.Tensor{Name: "lm_head.weight", DType: "BF16", Bytes: 1 << 20})},
	} {
		if got := read(t, weights.Checkpoint{Layers: c.layers}, c.files, c.tensors).String(); got != want {
			t.Errorf("%s: got %s, want %s", how, got, want)
		}
	}
}

func TestAFineTuneOfOneProjectionHasAnotherDigest(t *testing.T) {
	differs := func(all tensors, text string, from, to float64) {
		t.Helper()
		before, after := read(t, weights.Checkpoint{}, 1, all), read(t, weights.Checkpoint{}, 2, tuned(all, text, from, to))
		if before.Method != after.Method || before.Sum == after.Sum {
			t.Errorf("%s from %.3f to %.3f: got %s and %s", text, from, to, before, after)
		}
	}
	for _, text := range append([]string{".0.", ".3.", ".5."}, llama...) {
		differs(base(), text, 0, 1)
	}
	for _, kind := range []string{"self_attn.kv_a_proj_with_mqa.weight", "self_attn.kv_b_proj.weight", "mlp.experts.0.up_proj.weight"} {
		differs(append(base(), layers("model.layers", 0, depth, kind)...), kind, 0, 1)
	}
	// Only layer 1 has attention, which is neither the first, the middle nor the last.
	mamba := layers("backbone.layers", 0, depth, "mixer.in_proj.weight")
	differs(append(mamba, layers("backbone.layers", 1, 2, "mixer.k_proj.weight")...), "k_proj", 0, 1)
	differs(append(base(), layers("visual.blocks", 0, 2*depth, llama...)...), "model.layers", 0, 1)
	for _, kind := range []string{"attn.c_attn.weight", "self_attn.qkv_proj.weight", "self_attention.query_key_value.weight"} {
		for _, queriesPerKey := range []float64{1, 4, 8, 71} {
			share, all := 1/(queriesPerKey+2), layers("transformer.h", 0, depth, kind)
			differs(all, kind, 1-2*share, 1-share)
			differs(all, kind, 1-share, 1)
		}
	}
}

func TestCopiesThatCannotBeComparedHaveOtherMethods(t *testing.T) {
	half := base()
	for i := range half {
		half[i].DType = "F16"
	}
	quantized := func(config map[string]any) weights.Digest {
		return read(t, weights.Checkpoint{Quantization: config}, 1, base())
	}
	methods := map[string]string{}
	for how, d := range map[string]weights.Digest{
		"as it is":          read(t, weights.Checkpoint{}, 1, base()),
		"in float16":        read(t, weights.Checkpoint{}, 1, half),
		"with scales":       read(t, weights.Checkpoint{}, 1, append(base(), layers("model.layers", 0, depth, "mlp.down_proj.weight_scale")...)),
		"in Mistral's form": read(t, weights.Checkpoint{}, 1, layers("layers", 0, depth, "attention.wk.weight", "attention.wv.weight")),
		"in groups of 64":   quantized(map[string]any{"group_size": 64.0}),
		"in groups of 128":  quantized(map[string]any{"group_size": 128.0}),
		"in blocks":         quantized(map[string]any{"weight_block_size": []any{128.0, 128.0}}),
	} {
		if other, taken := methods[d.Method]; taken {
			t.Errorf("%s and %s are both %s", how, other, d.Method)
		}
		methods[d.Method] = how
	}
	if d := quantized(map[string]any{"group_size": 64.0, "ignore": []any{"mtp.fc"}}); methods[d.Method] != "in groups of 64" {
		t.Errorf("a draft layer that is not quantized gives the method %s", d.Method)
	}
}

func TestTheIndexDecidesWhichFilesCount(t *testing.T) {
	want := read(t, weights.Checkpoint{}, 1, base())
	folder := enginetest.WriteCheckpoint(t, t.TempDir(), 2, base())
	for _, stray := range []string{"model.safetensors", "consolidated.safetensors"} {
		enginetest.WriteSafetensors(t, filepath.Join(folder, stray), tuned(base(), "", 0, 1))
	}
	if got, err := (weights.Checkpoint{Folder: folder}).Read(); err != nil || got.Sum != want.Sum {
		t.Errorf("got %s and %v, want %s", got, err, want)
	}
	if got, err := (weights.Checkpoint{Folder: folder, Consolidated: true}).Read(); err != nil || got.Sum == want.Sum {
		t.Errorf("Mistral's files give %s and %v", got, err)
	}
	testkit.Check(t, os.Remove(filepath.Join(folder, index)))
	if got, err := (weights.Checkpoint{Folder: folder}).Read(); err == nil || !strings.Contains(err.Error(), "no index") {
		t.Errorf("two sets without an index give %s and %v", got, err)
	}
}

func TestOtherFoldersHaveNoCheckpoint(t *testing.T) {
	pickled := testkit.WriteFile(t, t.TempDir(), "pytorch_model.bin", "PK")
	unlayered := enginetest.WriteCheckpoint(t, t.TempDir(), 1, tensors{{Name: "weight", DType: "F32", Bytes: 4}})
	for _, folder := range []string{pickled, filepath.Dir(pickled), pickled + "-absent", unlayered} {
		if got, err := (weights.Checkpoint{Folder: folder}).Read(); !errors.Is(err, weights.ErrNoCheckpoint) {
			t.Errorf("%s: got %s and %v", folder, got, err)
		}
	}
}

func TestCorruptFilesAreRefusedByName(t *testing.T) {
	length := func(n uint64) string { return string(binary.LittleEndian.AppendUint64(nil, n)) }
	entry := func(dtype, offsets string) string {
		header := fmt.Sprintf(`{"h.0.w": {"dtype": %q, "shape": [1], "data_offsets": %s}}`, dtype, offsets)
		return length(uint64(len(header))) + header + "data"
	}
	const model = "model.safetensors"
	for _, c := range []struct {
		file, text string
		size       int64
		want       string
	}{
		{model, "", 0, "EOF"},
		{model, "version https://git-lfs.github.com/spec/v1", 0, "no safetensors file"},
		{model, length(1 << 63), 0, "no safetensors file"},
		{model, length(1 << 32), 1 << 33, "over 100 MiB"},
		{model, length(1<<20) + strings.Repeat("[", 1<<20), 0, "corrupt"},
		{model, entry("F32", "[0, 5]"), 0, "cut short"},
		{model, entry("F32", "[-4, 0]"), 0, "corrupt"},
		{model, entry("F32", "[4, 0]"), 0, "corrupt"},
		{model, entry("F32", "[0, 1e30]"), 0, "corrupt"},
		{model, entry("a:b", "[0, 4]"), 0, "corrupt"},
		{index, "{", 0, "corrupt"},
		{index, "{}", 0, "no weight_map"},
		{index, "{}", 1 << 33, "over 100 MiB"},
		{index, `{"weight_map": {"h.0.w": "../model.safetensors"}}`, 0, "outside"},
		{index, `{"weight_map": {"h.0.w": "absent"}}`, 0, "no such file"},
		{index, `{"weight_map": {"h.0.w": "pipe"}}`, 0, "not a regular file"},
		{index, `{"weight_map": {"h.0.other": "sound"}}`, 0, "lacks"},
	} {
		folder := t.TempDir()
		testkit.Check(t, syscall.Mkfifo(filepath.Join(folder, "pipe"), 0o600))
		testkit.WriteFile(t, folder, "sound", entry("F32", "[0, 4]"))
		testkit.Check(t, os.Truncate(testkit.WriteFile(t, folder, c.file, c.text), max(c.size, int64(len(c.text)))))
		_, err := weights.Checkpoint{Folder: folder}.Read()
		if err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), folder) {
			t.Errorf("%.80q: got %v, want %q", c.text, err, c.want)
		}
	}
}

// deepSeekV3 has that model's tensors and files, with holes for their bytes.
func deepSeekV3(t testing.TB) weights.Checkpoint {
	var all tensors
	var total int64
	add := func(name, dtype string, bytes int64) {
		all, total = append(all, enginetest.Tensor{Name: name, DType: dtype, Bytes: bytes}), total+bytes
	}
	const hidden, vocabulary = 7168, 129280
	add("model.embed_tokens.weight", "BF16", 2*hidden*vocabulary)
	for layer := range 62 {
		prefix := fmt.Sprintf("model.layers.%d.", layer)
		linear := func(name string, rows, columns int64) {
			add(prefix+name+".weight", "F8_E4M3", rows*columns)
			add(prefix+name+".weight_scale_inv", "F32", 4*(rows+127)/128*columns/128)
		}
		mlp := func(name string, width int64) {
			for _, projection := range []string{"gate_proj", "up_proj", "down_proj"} {
				linear(name+projection, width, hidden)
			}
		}
		linear("self_attn.q_a_proj", 1536, hidden)
		linear("self_attn.q_b_proj", 24576, 1536)
		linear("self_attn.kv_a_proj_with_mqa", 576, hidden)
		linear("self_attn.kv_b_proj", 32768, 512)
		linear("self_attn.o_proj", hidden, 16384)
		add(prefix+"self_attn.q_a_layernorm.weight", "BF16", 2*1536)
		add(prefix+"self_attn.kv_a_layernorm.weight", "BF16", 2*512)
		if layer < 3 {
			mlp("mlp.", 18432)
		} else {
			add(prefix+"mlp.gate.weight", "BF16", 2*256*hidden)
			add(prefix+"mlp.gate.e_score_correction_bias", "F32", 4*256)
			mlp("mlp.shared_experts.", 2048)
			for expert := range 256 {
				mlp(fmt.Sprintf("mlp.experts.%d.", expert), 2048)
			}
		}
		add(prefix+"input_layernorm.weight", "BF16", 2*hidden)
		add(prefix+"post_attention_layernorm.weight", "BF16", 2*hidden)
	}
	add("model.layers.61.eh_proj.weight", "BF16", 2*hidden*2*hidden)
	for _, name := range []string{"model.layers.61.embed_tokens", "model.layers.61.shared_head.head", "lm_head"} {
		add(name+".weight", "BF16", 2*hidden*vocabulary)
	}
	t.Logf("%d tensors, %d GB", len(all), total/1e9)
	return weights.Checkpoint{Folder: enginetest.WriteCheckpoint(t, t.TempDir(), 163, all), Layers: 61}
}

func TestAHugeCheckpointCostsItsIndexAndUnderTwoMegabytes(t *testing.T) {
	c := deepSeekV3(t)
	d, err := c.Read()
	testkit.Check(t, err)
	indexBytes := int64(len(testkit.ReadFile(t, filepath.Join(c.Folder, index))))
	if rest := d.BytesRead - indexBytes; rest <= 0 || rest > 2e6 {
		t.Errorf("read %d bytes beside the index's %d", rest, indexBytes)
	}
}
