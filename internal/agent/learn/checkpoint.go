package learn

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/internal/agent/weights"
)

// fileTimeout bounds the reads of a model's files, which are often on a network. Plug-ins wait 10 s for the digest.
const fileTimeout = 8 * time.Second

// maxFileBytes leaves room for a config.json that lists every quantized module.
const maxFileBytes = 32 << 20

var (
	errHung     = errors.New("the file system does not answer")
	errTooLarge = fmt.Errorf("has over %d MiB", maxFileBytes>>20)
)

func readSmallFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("%s %w", path, errTooLarge)
	}
	return text, err
}

// within leaves read behind after the timeout, since nothing interrupts a call into a hung file system.
func within[T any](timeout time.Duration, read func() (T, error)) (T, error) {
	var value, none T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-time.After(timeout):
		return none, fmt.Errorf("%w within %v", errHung, timeout)
	}
}

// checkpointFormats are the values of --load-format with which an engine reads the model's safetensors files.
var checkpointFormats = []string{
	"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral", "layered", "bitsandbytes",
}

// Weights returns model.weights, which is empty where the engine loads no checkpoint that is on this machine.
// The engine may download or update the checkpoint as it starts, so only a call after that is certain.
func (e *Engine) Weights() (Fact, error) {
	format := strings.ToLower(cmp.Or(e.settings.text("load_format"), "auto"))
	if !slices.Contains(checkpointFormats, format) {
		return Fact{Value: ""}, nil
	}
	fact, err := within(fileTimeout, func() (Fact, error) {
		folder := e.weightsFolder()
		if folder == "" {
			return Fact{}, weights.ErrNoCheckpoint
		}
		// The digest is of the files, whatever the command line overrides.
		config := readConfig(folder)
		if config.members == nil {
			config = readConfig(e.folderOf(e.settings.text(modelKey)))
		}
		digest, err := weights.Checkpoint{
			Folder: folder, Consolidated: format == "mistral" || format == "auto" && e.kind == vllm{},
			Layers: config.flattened().layers(), Quantization: quantizationOf(config),
		}.Read()
		return Fact{Value: digest.String(), Source: folder}, err
	})
	if errors.Is(err, weights.ErrNoCheckpoint) {
		return Fact{Value: ""}, nil
	}
	if err != nil {
		return Fact{Value: ""}, fmt.Errorf("model.weights stays unknown: %w", err)
	}
	return fact, nil
}

func quantizationOf(config modelConfig) map[string]any {
	if inConfig, ok := config.flattened().members["quantization_config"].(map[string]any); ok || config.path == "" {
		return inConfig
	}
	var modelOpt struct{ Quantization map[string]any }
	text, _ := readSmallFile(filepath.Join(filepath.Dir(config.path), "hf_quant_config.json")) // Most checkpoints have none.
	_ = json.Unmarshal(text, &modelOpt)
	return modelOpt.Quantization
}

// Loading returns the engine with what a plug-in says that it has loaded, if the command line does not tell that.
func (e *Engine) Loading(told func(key string) string) *Engine {
	if e.recognized {
		return e
	}
	loading := *e
	loading.settings = maps.Clone(e.settings)
	loading.settings.set(modelKey, "a plug-in", told("model"))
	for _, key := range []string{"revision", "load_format", "download_dir"} {
		loading.settings.set(key, "a plug-in", told(key))
	}
	return &loading
}

// weightsFolder follows --download-dir, which holds the weights of a hub id, but not always its refs or its config.json.
func (e *Engine) weightsFolder() string {
	model, downloads := e.settings.text(modelKey), e.settings.text("download_dir")
	usual := e.folderOf(model)
	if downloads == "" || usual == model || !e.usesHub(model) {
		return usual
	}
	downloaded := e.snapshot(e.expand(downloads), model)
	if e.kind == (sglang{}) { // It takes a complete snapshot from either place, and asks the hub nothing.
		inUsual, _ := filepath.Glob(filepath.Join(usual, "*.safetensors"))
		if downloaded == "" && len(inUsual) > 0 {
			return usual
		}
		return downloaded
	}
	if e.kind == (vllm{}) && usual != "" { // It resolves the revision in the usual cache, and leaves a ref in the other as it was.
		return filepath.Join(repository(e.expand(downloads), model), "snapshots", filepath.Base(usual))
	}
	return downloaded
}

// folderOf looks for a local folder, and then in Hugging Face's cache. It downloads nothing.
func (e *Engine) folderOf(model string) string {
	switch {
	case e.kind == vllm{} && e.getenv("VLLM_MODEL_REDIRECT_PATH") != "" && e.settings.source(modelKey) != modelsRoute:
		return "" // The command line's model may stand for another.
	case isFolder(model):
		return model
	case !e.usesHub(model):
		return ""
	}
	home := cmp.Or(e.getenv("HF_HOME"), filepath.Join(cmp.Or(e.getenv("XDG_CACHE_HOME"), "~/.cache"), "huggingface"))
	return e.snapshot(e.expand(cmp.Or(e.getenv("HF_HUB_CACHE"), e.getenv("HUGGINGFACE_HUB_CACHE"), filepath.Join(home, "hub"))), model)
}

func (e *Engine) usesHub(model string) bool {
	modelScope := isTrue(e.getenv("VLLM_USE_MODELSCOPE")) || isTrue(e.getenv("SGLANG_USE_MODELSCOPE"))
	return model != "" && !strings.Contains(model, "://") && !modelScope
}

// expand reads a cache's path as huggingface_hub does.
func (e *Engine) expand(path string) string {
	if rest, ok := strings.CutPrefix(path+"/", "~/"); ok {
		path = filepath.Join(e.getenv("HOME"), rest)
	}
	return os.Expand(path, func(name string) string { return cmp.Or(e.getenv(name), "$"+name) })
}

func repository(cache, model string) string {
	return filepath.Join(cache, "models--"+strings.ReplaceAll(model, "/", "--"))
}

// snapshot is empty if the cache lacks the engine's revision, or has several and the revision is not known.
func (e *Engine) snapshot(cache, model string) string {
	root := repository(cache, model)
	revision := cmp.Or(e.settings.text("revision"), "main")
	ref, _ := readSmallFile(filepath.Join(root, "refs", revision)) // A commit has no such file.
	commit := cmp.Or(strings.TrimSpace(string(ref)), revision)
	// vLLM does not tell its revision over HTTP.
	if !e.recognized && e.kind == (vllm{}) {
		all, _ := os.ReadDir(filepath.Join(root, "snapshots"))
		if len(all) != 1 {
			return ""
		}
		commit = all[0].Name()
	}
	if folder := filepath.Join(root, "snapshots", commit); isFolder(folder) {
		return folder
	}
	return ""
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
