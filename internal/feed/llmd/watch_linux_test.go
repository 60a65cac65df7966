package llmd

import (
	"encoding/binary"
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// standInPicker watches the file as llm-d-router 1.0.0 does. It loads the path on a write to the
// inode that it watches, and watches the path's new inode only when the old one is freed.
type standInPicker struct {
	t       *testing.T
	path    string
	inotify int
	loaded  map[string]loadedEntry
}

func startPicker(t *testing.T, path string) *standInPicker {
	inotify, err := syscall.InotifyInit1(syscall.IN_NONBLOCK | syscall.IN_CLOEXEC)
	testkit.Check(t, err)
	t.Cleanup(func() { _ = syscall.Close(inotify) })
	p := &standInPicker{t: t, path: path, inotify: inotify, loaded: loadAsLLMD(t, path)}
	p.watch()
	return p
}

func (p *standInPicker) watch() {
	_, err := syscall.InotifyAddWatch(p.inotify, p.path, syscall.IN_MODIFY|syscall.IN_DELETE_SELF)
	testkit.Check(p.t, err)
}

// has handles the events so far, which the kernel has queued by the time that a write returns.
func (p *standInPicker) has(name string) bool {
	event := make([]byte, syscall.SizeofInotifyEvent)
	for {
		if n, _ := syscall.Read(p.inotify, event); n <= 0 {
			_, found := p.loaded["team/"+name]
			return found && len(p.loaded) == 1
		}
		if binary.NativeEndian.Uint32(event[4:])&syscall.IN_DELETE_SELF != 0 {
			p.watch()
		}
		p.loaded = loadAsLLMD(p.t, p.path)
	}
}

func TestThePickerSeesEveryChangeWhileOthersHoldTheFileOpen(t *testing.T) {
	// The first picker starts on the plain file that an earlier release, or the user, has left.
	f, path := openLLMD(t, "endpoints.yaml", "endpoints: []\n")
	var pickers []*standInPicker
	for change := range 5 {
		pickers = append(pickers, startPicker(t, path))
		held, err := os.Open(path)
		testkit.Check(t, err)
		t.Cleanup(func() { _ = held.Close() })
		if change == 3 {
			f = llmdFeed(t, path, "us")
		}
		name := fmt.Sprint("e", change)
		f.sync(t, worker(name, "http://192.0.2.10"))
		for i, p := range pickers {
			if !p.has(name) {
				t.Errorf("after change %d, picker %d has %v", change, i, p.loaded)
			}
		}
	}
}

func TestThePickerSeesAnEditByHand(t *testing.T) {
	const edited = `endpoints: [{name: static, namespace: team, address: 192.0.2.99, port: "80"}]`
	for how, edit := range map[string]func(path string) error{
		"in place": func(path string) error { return os.WriteFile(path, []byte(edited), 0o644) },
		"by rename": func(path string) error {
			return os.Rename(testkit.WriteFile(t, t.TempDir(), "edited", edited), path)
		},
	} {
		f, path := openLLMD(t, "endpoints.yaml", "")
		picker := startPicker(t, path)
		f.sync(t)
		picker.has("")
		testkit.Check(t, edit(path))
		f.sync(t)
		if !picker.has("static") {
			t.Errorf("after an edit %s, the picker has %v", how, picker.loaded)
		}
	}
}
