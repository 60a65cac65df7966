// Package weights takes model.weights: a digest of a safetensors checkpoint, from a few small reads.
//
// Digests of one method are compared across releases. Any change to what is sampled or hashed needs a new scheme.
package weights

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
)

const (
	scheme      = "s1"
	windowBytes = 1024
	// parallelReads hides the round trips of a network file system.
	parallelReads = 16
)

// ErrNoCheckpoint means that the folder has no safetensors files of a model with numbered layers.
var ErrNoCheckpoint = errors.New("no safetensors checkpoint")

// Checkpoint says which files an engine has loaded.
type Checkpoint struct {
	Folder string
	// Consolidated prefers Mistral's consolidated*.safetensors, in a folder that has both formats.
	Consolidated bool
	// Layers is the count in config.json, which leaves out draft layers. It is 0 if that is not known.
	Layers int
	// Quantization is the checkpoint's quantization config, if it has one.
	Quantization map[string]any
}

// Digest is the outcome of reading a checkpoint.
type Digest struct {
	// Method is equal for two checkpoints whose bytes can be compared: those with the same tensor names, dtypes and quantization.
	Method    string
	Sum       string
	BytesRead int64
}

// String is the value of model.weights.
func (d Digest) String() string { return d.Method + ":" + d.Sum }

// Read takes the digest. It blocks for as long as the file system does.
func (c Checkpoint) Read() (Digest, error) {
	files := &folder{path: c.Folder}
	fileOf, err := files.tensorFiles(c.Consolidated)
	if err != nil {
		return Digest{}, err
	}
	samples, err := choose(maps.Keys(fileOf), c.Layers)
	if err != nil {
		return Digest{}, err
	}
	var reads errgroup.Group
	reads.SetLimit(parallelReads)
	for _, s := range samples {
		reads.Go(func() error { return s.read(files, fileOf[s.name]) })
	}
	if err := reads.Wait(); err != nil {
		return Digest{}, err
	}

	form, sum := sha256.New(), sha256.New()
	if err := json.NewEncoder(form).Encode(settingsOf(c.Quantization)); err != nil {
		return Digest{}, err
	}
	for _, s := range samples {
		fmt.Fprintf(form, "%d %q %q\n", s.layer, s.kind, s.DType)
		if len(s.Shape) > 2 { // Converters differ in the order of the axes of fused experts and of convolutions.
			fmt.Fprintln(form, s.Shape)
		}
		fmt.Fprintf(sum, "%d %x\n", s.Shape, s.data)
	}
	largest := slices.MaxFunc(samples, func(a, b *sample) int { return cmp.Compare(a.size(), b.size()) })
	return Digest{
		Method:    fmt.Sprintf("%s-%s-%x", scheme, strings.ToLower(largest.DType), form.Sum(nil)[:4]),
		Sum:       fmt.Sprintf("%x", sum.Sum(nil)[:16]),
		BytesRead: files.bytesRead.Load(),
	}, nil
}

// settingsOf drops the lists of modules, which grow with a draft layer. The tensors' dtypes say the same.
func settingsOf(quantization map[string]any) map[string]any {
	kept := map[string]any{}
	for key, value := range quantization {
		switch value := value.(type) {
		case nil:
		case map[string]any:
			kept[key] = settingsOf(value)
		case []any:
			if slices.ContainsFunc(value, func(item any) bool { _, is := item.(float64); return is }) {
				kept[key] = value
			}
		default:
			kept[key] = value
		}
	}
	return kept
}

// fused matches the tensors that hold several projections, of which a fine-tune may change one.
var fused = regexp.MustCompile(`(?i)qkv|query_key_value|key_value|c_attn|w_pack|in_proj|kv_[ab]|gate_up`)

// windows returns where the sample's reads begin within its tensor.
func (s *sample) windows() []int64 {
	last := s.size() - windowBytes
	if last <= 0 {
		return []int64{0}
	}
	// An odd fraction keeps the windows from all falling on the first row of a head.
	fromEnd := last / 1000 * 618
	starts := []int64{0, last, last - fromEnd}
	if fused.MatchString(s.kind) {
		// K and V are the last two parts and of one size, so halving the distance hits both, however many query heads precede them.
		for range 7 {
			fromEnd /= 2
			starts = append(starts, last-fromEnd)
		}
	}
	return starts
}

func (s *sample) read(files *folder, name string) (err error) {
	s.tensor, err = files.tensor(name, s.name)
	if err != nil {
		return err
	}
	f, _, err := files.open(name)
	if err != nil {
		return err
	}
	defer f.Close()
	for _, start := range s.windows() {
		window, err := files.readAt(f, s.Offsets[0]+start, min(windowBytes, s.size()))
		if err != nil {
			return err
		}
		s.data = append(s.data, window...)
	}
	return nil
}
