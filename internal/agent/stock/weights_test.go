package stock_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/agent/stock/stocktest"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

func TestTheCheckpointIsFoundWhereTheEngineLoadsIt(t *testing.T) {
	home, downloads := t.TempDir(), t.TempDir()
	hub := filepath.Join(home, ".cache/huggingface/hub")
	old, current := enginetest.CacheModel(t, hub, "c1", "old"), enginetest.CacheModel(t, hub, "c2", "new")
	downloaded, stale := enginetest.CacheModel(t, downloads, "c2", "new"), enginetest.CacheModel(t, downloads, "c1", "old")
	const vllm, sglang = " vllm serve " + enginetest.RecordedModel, " sglang serve " + enginetest.RecordedModel
	for line, want := range map[string]string{
		vllm:                                  current,
		vllm + " --revision c1":               old,
		vllm + " --revision c3":               "",
		vllm + " --hf-config-path " + old:     current,
		vllm + " --load-format safetensors":   current,
		vllm + " --load-format dummy":         "",
		vllm + " --load_format=sharded_state": "",
		sglang + " --load-format remote":      "",
		" vllm serve " + old:                  old,
		" vllm serve s3://bucket/model":       "",
		" vllm serve org/absent":              "",
		"VLLM_USE_MODELSCOPE=True" + vllm:     "",
		"VLLM_MODEL_REDIRECT_PATH=map" + vllm: "",

		"HF_HUB_CACHE=" + downloads + vllm:                 stale,
		"HOME=/ XDG_CACHE_HOME=" + home + "/.cache" + vllm: current,
		"HF_HOME=~/.cache/huggingface" + vllm:              current,
		"HF_HOME=$HOME/.cache/huggingface" + vllm:          current,
		vllm + " --download-dir " + downloads:              downloaded,
		vllm + " --download-dir " + t.TempDir():            "",
		sglang + " --download-dir " + downloads:            stale,
		sglang + " --download-dir " + t.TempDir():          current,
	} {
		got, err := stocktest.Read(t, "env HOME="+home+" "+line).Weights()
		if err != nil || got.Source != want || (got.String() == "") != (want == "") {
			t.Errorf("%s: got %q from %q and %v, want it from %q", line, got, got.Source, err, want)
		}
	}
	for line, want := range map[string]string{"env HOME=" + home + " ./start": stale, "vllm serve " + current: current} {
		loading := stocktest.Read(t, line).Loading(stocktest.Kinds[0], enginetest.RecordedModel, "", "", downloads)
		if got, err := loading.Weights(); err != nil || got.Source != want {
			t.Errorf("%s with a plug-in: got %q and %v, want %q", line, got.Source, err, want)
		}
	}
}

func TestTheCheckpointsOwnConfigCountsItsLayersAndNamesItsQuantization(t *testing.T) {
	digest := func(layers int, config, flags string) string {
		folder := enginetest.WriteCheckpoint(t, t.TempDir(), 1, enginetest.Layers("", "model.layers", 0, layers, "k_proj.weight"))
		testkit.WriteFile(t, folder, "config.json", config)
		got, err := stocktest.Read(t, "vllm serve "+folder+flags).Weights()
		testkit.Check(t, err)
		return got.String()
	}
	want := digest(4, `{"num_hidden_layers": 4}`, "")
	if got := digest(5, `{"text_config": {"num_hidden_layers": 4}}`, " --hf-overrides.num_hidden_layers 5"); got != want {
		t.Errorf("with a draft layer: got %s, want %s", got, want)
	}
	method, _, _ := strings.Cut(want, ":")
	if got := digest(4, `{"num_hidden_layers": 4, "quantization_config": {"bits": 4}}`, ""); strings.HasPrefix(got, method) {
		t.Errorf("a quantized copy has %s too", method)
	}
}

func TestACorruptCheckpointIsUnknownAndNamed(t *testing.T) {
	folder := enginetest.WriteModel(t, t.TempDir(), "")
	shard := filepath.Join(folder, "model-00002-of-000002.safetensors")
	testkit.Check(t, os.Truncate(shard, 1000))
	if got, err := stocktest.Read(t, "vllm serve "+folder).Weights(); got.String() != "" || err == nil ||
		!strings.Contains(err.Error(), shard) {
		t.Errorf("got %q and %v", got, err)
	}
}
