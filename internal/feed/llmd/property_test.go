package llmd

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"unicode"

	"github.com/google/uuid"
	"pgregory.net/rapid"
	k8syaml "sigs.k8s.io/yaml"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
)

type loadedEntry struct {
	Name, Namespace, Address, Port string
	Labels                         map[string]string
}

// loadAsLLMD stands in for llm-d-router 1.0.0. It uses the same YAML library, and
// fails on whatever would keep llm-d from starting. The entries are by namespace/name.
func loadAsLLMD(t interface{ Fatalf(string, ...any) }, path string) map[string]loadedEntry {
	raw, err := os.ReadFile(path)
	if err != nil || len(raw) > 1<<20 {
		t.Fatalf("the file has %d bytes: %v", len(raw), err)
	}
	var file struct{ Endpoints []loadedEntry }
	converted, err := k8syaml.YAMLToJSON(raw)
	if err := errors.Join(err, json.Unmarshal(converted, &file)); err != nil {
		t.Fatalf("%v in\n%.2000s", err, raw)
	}
	entries := map[string]loadedEntry{}
	for _, e := range file.Endpoints {
		id := cmp.Or(e.Namespace, "default") + "/" + e.Name
		ip, _ := netip.ParseAddr(e.Address)
		port, _ := strconv.Atoi(e.Port)
		if _, twice := entries[id]; twice || e.Name == "" || !ip.Is4() || port < 1 || port > 65535 {
			t.Fatalf("llm-d refuses %+v", e)
		}
		entries[id] = e
	}
	return entries
}

// awkwardWords are valid names that YAML 1.1 or 1.2 reads as something other than text.
func awkwardWords() *rapid.Generator[string] {
	const words = "y N on Off null NULL true 1e3 1e999 0x1F 0o7 0b1 0b-1 017 09 1_000 1. 2001-01-01 2001-1-1 NaN 1.e-3"
	return rapid.SampledFrom(strings.Fields(words))
}

func awkwardText(most int) *rapid.Generator[string] {
	pieces := rapid.OneOf(awkwardWords(), rapid.StringN(1, 3, -1), rapid.SampledFrom([]string{
		"<<", "<", "~", "=", ": ", "- ", "? ", "#", "&a", "*a", "!!int ", "|", ">", "{", "]", `"`, "'", `\`, "%", "---", ".inf", "12:30",
		" ", "\t", "\n", "\r", "\x00", "\x1b", "\x7f", "\u0085",
		"\u00a0", "\u2028", "\ufeff", "\ufffe", "\uffff", "\U0001F600", "\nkvregistry_owner: them\n",
	}))
	return rapid.Custom(func(t *rapid.T) string {
		text := strings.Join(rapid.SliceOfN(pieces, 1, 4).Draw(t, "pieces"), "")
		text = strings.Repeat(text, rapid.SampledFrom([]int{1, 1, 1, most}).Draw(t, "times"))
		return strings.ToValidUTF8(text[:min(len(text), most)], "")
	})
}

// awkwardWorker is anything that the registry lets one engine, or one server's DP engines, register.
func awkwardWorker(t *rapid.T) feed.Worker {
	reserved := rapid.SampledFrom(append(feed.MarkLabels(), labelEndpoint, labelPool, labelRole, labelEngineType, labelSidecar))
	keys := rapid.OneOf(reserved, awkwardText(317).Filter(func(key string) bool {
		return key != "" && !strings.ContainsFunc(key, unicode.IsControl)
	}))
	values := rapid.OneOf(rapid.SampledFrom([]string{"", "them", "prefill", "80", "0"}), awkwardText(1024))
	name := rapid.OneOf(awkwardWords(), rapid.SampledFrom([]string{"theirs", strings.Repeat("n", 123)})).Draw(t, "name")
	worker := feed.Worker{
		Role: engine.Decode, Pool: rapid.SampledFrom([]string{"", "1234567890e1"}).Draw(t, "pool"),
		Boots:  feed.Boots{{Name: name, ID: uuid.NewString(), Generation: 1}},
		Labels: rapid.MapOfN(keys, values, 0, 64).Draw(t, "labels"),
		URL: rapid.SampledFrom([]string{
			"http://192.0.2.1", "http://192.0.2.1/a: b#c", "http://[::ffff:192.0.2.1]:81", "http://[2001:db8::1]",
			"http://192.0.2.10/other", "https://192.0.2.20:80",
		}).Draw(t, "url"),
	}
	least := rapid.SampledFrom([]int{0, 64}).Draw(t, "label count")
	for i := len(worker.Labels); i < least; i++ {
		worker.Labels[fmt.Sprint("fill", i)] = strings.Repeat("\x01", 1024)
	}
	for i := range rapid.SampledFrom([]int{0, 0, 0, 4095}).Draw(t, "more DP engines") {
		worker.Boots = append(worker.Boots, feed.Boot{Name: fmt.Sprint(name, "-", i), ID: uuid.NewString()})
	}
	return worker
}

func TestNoEngineCanHarmTheDiscoveryFile(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(rt *rapid.T) {
		us, path := openLLMD(t, rapid.SampledFrom([]string{"e.yaml", "e.json"}).Draw(rt, "file"), "")
		them, ours, awkward := llmdFeed(t, path, "them"), worker("ours", "http://192.0.2.10"), awkwardWorker(rt)
		them.sync(t, worker("theirs", "http://192.0.2.20"))
		us.sync(t, ours)
		before := loadAsLLMD(rt, path)
		leftOut := us.sync(t, awkward, ours)
		after := loadAsLLMD(rt, path)
		for id, e := range before {
			if !reflect.DeepEqual(after[id], e) {
				rt.Fatalf("%s has become %+v", id, after[id])
			}
			delete(after, id)
		}
		if info, _ := os.Stat(path); info.Size() > 32<<10 {
			rt.Fatalf("one engine takes %d bytes", info.Size())
		}
		if rewrites(path, func() { us.sync(t, awkward, ours) }) {
			rt.Fatalf("the file was written again")
		}
		problems := fmt.Sprint(leftOut)
		e, fed := after["team/"+awkward.Boots[0].Name]
		if fed == strings.Contains(problems, "is left out") || len(after) > 1 {
			rt.Fatalf("the new entries are %+v, and the problems %s", after, problems)
		}
		if fed {
			checkAwkwardEntry(rt, e, awkward, problems)
		}
	})
}

func checkAwkwardEntry(t *rapid.T, e loadedEntry, from feed.Worker, problems string) {
	if e.Address != "192.0.2.1" && e.Port == "80" {
		t.Fatalf("it has another engine's address: %+v", e)
	}
	want := map[string]string{}
	maps.Copy(want, from.Labels)
	for _, key := range feed.MarkLabels() {
		delete(want, key)
	}
	maps.Copy(want, from.Mark(feed.Owner{Name: "us"}))
	maps.Copy(want, map[string]string{labelRole: "decode", labelPool: from.Pool, labelEndpoint: from.URL})
	for key, value := range want {
		if e.Labels[key] != value && !strings.Contains(problems, strconv.Quote(key)) {
			t.Fatalf("the label %q is %q, not %q", key, e.Labels[key], value)
		}
		delete(e.Labels, key)
	}
	if len(e.Labels) > 0 {
		t.Fatalf("it has gained the labels %q", e.Labels)
	}
}
