package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/kvregistry/kvregistry/internal/agent/facts"
	"github.com/kvregistry/kvregistry/internal/agent/weights"
)

// fileTimeout bounds the reads of a model's files, which are often on a network.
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

// Digest returns model.weights of the checkpoint that find returns. configFolder has its config.json, if the checkpoint's own has none.
func Digest(find func() (c weights.Checkpoint, configFolder string)) (facts.Fact, error) {
	fact, err := within(fileTimeout, func() (facts.Fact, error) {
		c, configFolder := find()
		if c.Folder == "" {
			return facts.Fact{}, weights.ErrNoCheckpoint
		}
		// The digest is of the files, whatever the command line overrides.
		config := readConfig(c.Folder)
		if !config.Found() {
			config = readConfig(configFolder)
		}
		c.Layers, c.Quantization = config.flattened().Layers(), quantizationOf(config)
		digest, err := c.Read()
		return facts.Fact{Value: digest.String(), Source: c.Folder}, err
	})
	if errors.Is(err, weights.ErrNoCheckpoint) {
		return facts.Fact{Value: ""}, nil
	}
	if err != nil {
		return facts.Fact{Value: ""}, fmt.Errorf("model.weights stays unknown: %w", err)
	}
	return fact, nil
}

func quantizationOf(config Config) map[string]any {
	if inConfig, ok := config.flattened().members["quantization_config"].(map[string]any); ok || config.Path == "" {
		return inConfig
	}
	var modelOpt struct{ Quantization map[string]any }
	text, _ := readSmallFile(filepath.Join(filepath.Dir(config.Path), "hf_quant_config.json")) // Most checkpoints have none.
	_ = json.Unmarshal(text, &modelOpt)
	return modelOpt.Quantization
}
