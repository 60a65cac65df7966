//go:build compat

package compat

import (
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// apidiffVersion is not in go.mod, where it would raise the versions of the product's own modules.
const apidiffVersion = "v0.0.0-20261211212107-2c960c75c82f"

// broken compares two interfaces, each given as a list of facts such as "kvregistry ls --role".
// Every released fact must still hold, and more may. The fact "X requires Y" works the other
// way round: it may go, and it may not be added to an X that was released.
func broken(released, today []string) (problems []string) {
	set := func(facts []string) map[string]bool {
		has := map[string]bool{}
		for _, fact := range facts {
			has[fact] = true
		}
		return has
	}
	was, is := set(released), set(today)
	lastGone := "" // A route that is gone is named once, and not again for each of its fields.
	for _, fact := range slices.Sorted(maps.Keys(was)) {
		if !is[fact] && !strings.Contains(fact, " requires ") && !strings.HasPrefix(fact, lastGone+" ") {
			problems, lastGone = append(problems, "gone: "+fact), fact
		}
	}
	for _, fact := range slices.Sorted(maps.Keys(is)) {
		if owner, _, ok := strings.Cut(fact, " requires "); ok && was[owner] && !was[fact] {
			problems = append(problems, "new: "+fact)
		}
	}
	return problems
}

// checkKept also wants some known facts among the released ones, so that a reader that finds nothing cannot pass.
func checkKept(t *testing.T, released, today []string, known ...string) {
	t.Helper()
	for _, fact := range known {
		if !slices.Contains(released, fact) {
			t.Errorf("%q was not found in the release", fact)
		}
	}
	for _, problem := range broken(released, today) {
		t.Error(problem)
	}
	t.Logf("compared %d facts", len(released))
}

func TestGoNames(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		for _, pkg := range r.packages {
			if changes := incompatibleGo(t, r.source, root(t), "./"+pkg); changes != "" {
				t.Errorf("package %s:\n%s", pkg, changes)
			}
		}
	})
}

// incompatibleGo returns what apidiff finds between a package in two trees.
func incompatibleGo(t *testing.T, released, today, pkg string) string {
	bin := filepath.Join(root(t), "bin", "apidiff-"+apidiffVersion)
	if _, err := os.Stat(filepath.Join(bin, "apidiff")); err != nil {
		tool(t, today, "env", "GOBIN="+bin, "go", "install", "golang.org/x/exp/cmd/apidiff@"+apidiffVersion)
	}
	apidiff, exported := filepath.Join(bin, "apidiff"), filepath.Join(t.TempDir(), "exported")
	tool(t, released, apidiff, "-w", exported, pkg)
	return tool(t, today, apidiff, "-incompatible", exported, pkg)
}

func TestPythonNames(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		released, today := filepath.Join(r.source, "python", "src"), filepath.Join(root(t), "python", "src")
		checkKept(t, pythonFacts(t, released, released), pythonFacts(t, released, today),
			"kvregistry.Client.lookup takes name at position 1", "kvregistry.Summary.boot_id", "kvregistry.Registration.boot_id",
			"kvregistry.errors.Invalid is a ValueError", "kvregistry.vllm.NixlConnector takes role by keyword")
	})
}

// pythonFacts describes, in the package under source, the names that are public under released.
func pythonFacts(t *testing.T, released, source string) []string {
	return strings.Split(output(t, []string{"PYTHONPATH=" + source}, "python3", "-B", "testdata/names.py", released), "\n")
}

func TestCommandsFlagsAndVariables(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		checkKept(t, commandFacts(t, r.binary), commandFacts(t, registrytest.Binary(t)),
			"kvregistry completion zsh", "kvregistry ls is also list", "kvregistry ls --label is also -l",
			"kvregistry drain --dry-run is a switch", "kvregistry serve --listen reads KVREGISTRY_LISTEN")
	})
}

// commandFacts reads the help of a command, and of all commands under it.
func commandFacts(t *testing.T, binary string, path ...string) []string {
	flagLine := regexp.MustCompile(`^ +(?:(-\w), )?(--[\w-]+)( \S)?`)
	variable := regexp.MustCompile(`\[\$(KVREGISTRY_\w+)\]`)
	command := strings.Join(append([]string{"kvregistry"}, path...), " ")
	_, help, _ := strings.Cut(output(t, nil, slices.Concat([]string{binary}, path, []string{"--help"})...), "Usage:\n")
	facts, section := []string{command}, "Usage:"
	for line := range strings.Lines(help) {
		words, flag := strings.Fields(line), flagLine.FindStringSubmatch(line)
		switch {
		case len(words) == 0:
		case line[0] != ' ':
			section = strings.TrimSpace(line)
		case section == "Usage:", section == "Examples:":
		case section == "Aliases:":
			for _, alias := range words[1:] {
				facts = append(facts, command+" is also "+strings.TrimSuffix(alias, ","))
			}
		case !strings.HasSuffix(section, "Flags:"):
			facts = append(facts, commandFacts(t, binary, append(slices.Clone(path), words[0])...)...)
		case flag != nil:
			name := command + " " + flag[2]
			if flag[3] == "" {
				facts = append(facts, name+" is a switch")
			} else {
				facts = append(facts, name+" takes a value")
			}
			if flag[1] != "" {
				facts = append(facts, name+" is also "+flag[1])
			}
			if match := variable.FindStringSubmatch(line); match != nil {
				facts = append(facts, name+" reads "+match[1])
			}
		}
	}
	return facts
}

func TestRoutesAndMetrics(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		facts := func(binary string) []string {
			_, s := serve(t, binary, t.TempDir())
			s.call(http.StatusOK, http.MethodGet, s.register(newBoot("default", "p", "prefill")).path()+"/workers", nil)
			openAPI := decode(t, s.call(http.StatusOK, http.MethodGet, "/openapi.json", nil))
			return append(routeFacts(openAPI.(object)), metricFacts(s)...)
		}
		const namespace = " /v1/namespaces/{namespace}"
		checkKept(t, facts(r.binary), facts(registrytest.Binary(t)),
			"get"+namespace+"/handshake query peer_engine_id",
			"put"+namespace+"/engines/{name} request application/json.workers[] requires host",
			"get"+namespace+"/watch reply 200 text/event-stream(down).data always has boot_id",
			"metric kvregistry_takeovers_total counter", "metric kvregistry_requests_total has the label code")
	})
}

func metricFacts(s server) (facts []string) {
	text := string(s.call(http.StatusOK, http.MethodGet, "/metrics", nil))
	for _, match := range regexp.MustCompile(`(?m)^# TYPE (kvregistry_.*)`).FindAllStringSubmatch(text, -1) {
		facts = append(facts, "metric "+match[1])
	}
	for _, series := range regexp.MustCompile(`(?m)^(kvregistry_\w+)\{(.*)\}`).FindAllStringSubmatch(text, -1) {
		for _, label := range regexp.MustCompile(`(\w+)="[^"]*"`).FindAllStringSubmatch(series[2], -1) {
			facts = append(facts, "metric "+series[1]+" has the label "+label[1])
		}
	}
	return facts
}

// An edit changes a small interface. want is part of the complaint, or "" for a change that is allowed.
type edit struct{ from, to, want string }

func checkEdits(t *testing.T, original string, compare func(edited string) string, edits ...edit) {
	t.Helper()
	for _, e := range edits {
		if !strings.Contains(original, e.from) {
			t.Fatalf("there is no %q to edit", e.from)
		}
		got := compare(strings.Replace(original, e.from, e.to, 1))
		if !strings.Contains(got, e.want) || e.want == "" && got != "" {
			t.Errorf("from %q to %q: got %q, want %q", e.from, e.to, got, e.want)
		}
	}
}

func TestTheGoCheckAllowsOnlyAdditions(t *testing.T) {
	const original = "package p\ntype T struct{ A int }\nfunc (T) M(int) {}\n"
	module := func(source string) string {
		dir := t.TempDir()
		testkit.WriteFile(t, dir, "go.mod", "module example.com/p\ngo 1.26\n")
		testkit.WriteFile(t, dir, "p.go", source)
		return dir
	}
	checkEdits(t, original, func(edited string) string { return incompatibleGo(t, module(original), module(edited), ".") },
		edit{"A int }", "A, B int }\nfunc (T) N() {}", ""},
		edit{"A int", "B int", "T.A: removed"},
		edit{"M(int)", "M(string)", "T.M: changed"})
}

func TestThePythonCheckAllowsOnlyAdditions(t *testing.T) {
	const original = `import dataclasses
@dataclasses.dataclass
class D:
    x: int = 0
class C(ValueError):
    def m(self, a, b=1, *, c=2):
        self.seen = a
`
	source := func(text string) string {
		dir := t.TempDir()
		testkit.Check(t, os.Mkdir(filepath.Join(dir, "kvregistry"), 0o755))
		testkit.WriteFile(t, dir, "kvregistry/__init__.py", text)
		return dir
	}
	released := source(original)
	facts := pythonFacts(t, released, released)
	checkEdits(t, original, func(edited string) string {
		return strings.Join(broken(facts, pythonFacts(t, released, source(edited))), "\n")
	},
		edit{"a, b=1, *, c=2", "a=0, b=1, c=2, d=3", ""},
		edit{"x: int = 0", "x: int = 0\n    y: int = 0", ""},
		edit{"x: int = 0", "y: int = 0\n    x: int = 0", "gone: kvregistry.D takes x at position 0"},
		edit{"class D", "class E", "gone: kvregistry.D\n"},
		edit{"(ValueError)", "", "gone: kvregistry.C is a ValueError"},
		edit{"def m", "async def m", "gone: kvregistry.C.m is a plain function"},
		edit{"b=1", "b", "new: kvregistry.C.m requires b"},
		edit{"c=2", "d=2", "gone: kvregistry.C.m takes c by keyword"},
		edit{"self.seen", "self._seen", "gone: kvregistry.C.seen"})
}
