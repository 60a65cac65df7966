package checkpoint

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"

	"github.com/kvregistry/kvregistry/internal/agent/settings"
)

// Hub is Hugging Face's cache, as one engine sees it. It downloads nothing.
type Hub struct {
	Getenv   func(string) string
	Revision string
	// UnknownRevision takes a model's only snapshot, and none of several.
	UnknownRevision bool
}

// Folder returns the model's local folder or its snapshot in the usual cache, or "" if it has neither.
func (h Hub) Folder(model string) string {
	switch {
	case isFolder(model):
		return model
	case !h.Serves(model):
		return ""
	}
	home := cmp.Or(h.Getenv("HF_HOME"), filepath.Join(cmp.Or(h.Getenv("XDG_CACHE_HOME"), "~/.cache"), "huggingface"))
	return h.Snapshot(cmp.Or(h.Getenv("HF_HUB_CACHE"), h.Getenv("HUGGINGFACE_HUB_CACHE"), filepath.Join(home, "hub")), model)
}

// Serves reports whether the engine takes the model for an id of the hub.
func (h Hub) Serves(model string) bool {
	modelScope := settings.IsTrue(h.Getenv("VLLM_USE_MODELSCOPE")) || settings.IsTrue(h.Getenv("SGLANG_USE_MODELSCOPE"))
	return model != "" && !strings.Contains(model, "://") && !modelScope && !isFolder(model)
}

// Snapshot is empty if the cache lacks the engine's revision.
func (h Hub) Snapshot(cache, model string) string {
	root, revision := h.repository(cache, model), cmp.Or(h.Revision, "main")
	ref, _ := readSmallFile(filepath.Join(root, "refs", revision)) // A commit has no such file.
	commit := cmp.Or(strings.TrimSpace(string(ref)), revision)
	if h.UnknownRevision {
		all, _ := os.ReadDir(filepath.Join(root, "snapshots"))
		if len(all) != 1 {
			return ""
		}
		commit = all[0].Name()
	}
	if folder := h.Commit(cache, model, commit); isFolder(folder) {
		return folder
	}
	return ""
}

// Commit is where a cache keeps one commit of a model.
func (h Hub) Commit(cache, model, commit string) string {
	return filepath.Join(h.repository(cache, model), "snapshots", commit)
}

// repository reads the cache's path as huggingface_hub does.
func (h Hub) repository(cache, model string) string {
	if rest, ok := strings.CutPrefix(cache+"/", "~/"); ok {
		cache = filepath.Join(h.Getenv("HOME"), rest)
	}
	cache = os.Expand(cache, func(name string) string { return cmp.Or(h.Getenv(name), "$"+name) })
	return filepath.Join(cache, "models--"+strings.ReplaceAll(model, "/", "--"))
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
