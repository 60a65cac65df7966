package enginetest

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// Tensor is one tensor of a stand-in checkpoint. Its bytes are a hole in the file unless it has Data.
type Tensor struct {
	Name, DType string
	Bytes       int64
	Data        []byte
}

// Layers returns BF16 tensors of each kind for the layers from first up to end. Their bytes follow from the seed, the layer and the kind.
func Layers(seed, prefix string, first, end int, kinds ...string) (all []Tensor) {
	for layer := first; layer < end; layer++ {
		for _, kind := range kinds {
			data := make([]byte, 64<<10)
			_, _ = rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, seed, layer, kind))).Read(data)
			all = append(all, Tensor{fmt.Sprintf("%s.%d.%s", prefix, layer, kind), "BF16", int64(len(data)), data})
		}
	}
	return all
}

// WriteCheckpoint cuts the tensors into safetensors files, with an index if there are several, and returns the folder.
func WriteCheckpoint(t testing.TB, folder string, files int, tensors []Tensor) string {
	t.Helper()
	testkit.Check(t, os.MkdirAll(folder, 0o755))
	if files == 1 {
		WriteSafetensors(t, filepath.Join(folder, "model.safetensors"), tensors)
		return folder
	}
	fileOf := map[string]string{}
	for i := range files {
		name := fmt.Sprintf("model-%05d-of-%06d.safetensors", i+1, files)
		part := tensors[i*len(tensors)/files : (i+1)*len(tensors)/files]
		WriteSafetensors(t, filepath.Join(folder, name), part)
		for _, tensor := range part {
			fileOf[tensor.Name] = name
		}
	}
	index, err := json.MarshalIndent(object{"metadata": object{}, "weight_map": fileOf}, "", "  ")
	testkit.Check(t, err)
	testkit.WriteFile(t, folder, "model.safetensors.index.json", string(index))
	return folder
}

// WriteSafetensors writes one file.
func WriteSafetensors(t testing.TB, path string, tensors []Tensor) {
	t.Helper()
	entries, end := object{"__metadata__": object{"format": "pt"}}, int64(0)
	for _, tensor := range tensors {
		offsets := []int64{end, end + tensor.Bytes}
		entries[tensor.Name] = object{"dtype": tensor.DType, "shape": []int64{tensor.Bytes / 2}, "data_offsets": offsets}
		end += tensor.Bytes
	}
	header, err := json.Marshal(entries)
	testkit.Check(t, err)
	header = slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header)
	testkit.Check(t, os.WriteFile(path, header, 0o600))
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	testkit.Check(t, err)
	defer f.Close()
	at := int64(len(header))
	for _, tensor := range tensors {
		_, err := f.WriteAt(tensor.Data, at)
		testkit.Check(t, err)
		at += tensor.Bytes
	}
	testkit.Check(t, f.Truncate(at))
}

// WriteModel writes the config.json of RecordedModel, and a stand-in checkpoint whose weights follow from the seed.
func WriteModel(t testing.TB, folder, seed string) string {
	t.Helper()
	WriteCheckpoint(t, folder, 2, Layers(seed, "model.layers", 0, 4, "self_attn.k_proj.weight", "self_attn.v_proj.weight"))
	testkit.WriteFile(t, folder, "config.json", string(recording("config.json")))
	return folder
}

// CacheModel does to a Hugging Face cache what a download of RecordedModel's main branch does, and returns the snapshot.
func CacheModel(t testing.TB, cache, commit, seed string) string {
	t.Helper()
	repository := filepath.Join(cache, recordedRepository)
	testkit.Check(t, os.MkdirAll(filepath.Join(repository, "refs"), 0o755))
	testkit.WriteFile(t, repository, "refs/main", commit)
	return WriteModel(t, filepath.Join(repository, "snapshots", commit), seed)
}
