// Package manual_test checks the README and the docs against the product.
package manual_test

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

const root = "../.."

func pages(t *testing.T) []string {
	t.Helper()
	top, _ := filepath.Glob(root + "/*.md")
	docs, _ := filepath.Glob(root + "/docs/*.md")
	reference, _ := filepath.Glob(root + "/docs/reference/*.md")
	if len(top) == 0 || len(docs) == 0 || len(reference) == 0 {
		t.Fatal("the pages were not found")
	}
	return slices.Concat(top, docs, reference)
}

// blocks returns a page's examples in one language.
func blocks(t *testing.T, page, language string) (examples []string) {
	t.Helper()
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(testkit.ReadFile(t, page), -1) {
		examples = append(examples, match[1])
	}
	return examples
}

// The comment after each command is a piece of what it must print.
func TestTheWalkThroughWithCurlWorksTwice(t *testing.T) {
	t.Parallel()
	script := blocks(t, root+"/docs/reference/api.md", "sh")[0]
	server := registrytest.Serve(t).URL
	script = strings.ReplaceAll(script, "http://127.0.0.1:7600", server)
	commented := regexp.MustCompile(`(?m)^((?:curl|register) .*?) +# (.*)$`)
	steps := commented.FindAllStringSubmatch(script, -1)
	if len(steps) < 5 {
		t.Fatalf("found only %d steps", len(steps))
	}
	for round := range 2 {
		out, err := exec.Command("bash", "-c", commented.ReplaceAllString(script, "$1; echo ====")).CombinedOutput()
		printed := strings.Split(string(out), "====")
		if err != nil || len(printed) != len(steps)+1 {
			t.Fatalf("%v: %s", err, out)
		}
		for i, step := range steps {
			if !strings.Contains(printed[i], step[2]) {
				t.Errorf("%s\nshould print %s, and printed %s", step[1], step[2], printed[i])
			}
		}
		// The second round's restarts add up to a crash loop.
		out, err = exec.Command(registrytest.Binary(t), "doctor", "--server", server, "-n", "default").CombinedOutput()
		if round == 0 && err != nil {
			t.Errorf("the fleet is not clean: %v: %s", err, out)
		}
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	link, heading, punctuation := regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`), regexp.MustCompile(`(?m)^#+ (.*)$`), regexp.MustCompile(`[^a-z0-9_ -]`)
	for _, page := range pages(t) {
		for _, match := range link.FindAllStringSubmatch(testkit.ReadFile(t, page), -1) {
			target := page
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(page), match[1])
			}
			_, err := os.Stat(target)
			found := err == nil && match[2] == ""
			if err == nil && !found {
				for _, h := range heading.FindAllStringSubmatch(testkit.ReadFile(t, target), -1) {
					found = found || strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(h[1]), ""), " ", "-") == match[2]
				}
			}
			if !found {
				t.Errorf("%s has a dead link: %s", page, match[0])
			}
		}
	}
}

func TestEveryVariableInTheManualIsRead(t *testing.T) {
	t.Parallel()
	var known strings.Builder
	for _, command := range []string{"serve", "agent", "feed", "drain"} {
		help, err := exec.Command(registrytest.Binary(t), command, "--help").Output()
		testkit.Check(t, err)
		known.Write(help)
	}
	for _, source := range []string{"python/src/kvregistry/plugins", "internal/testkit/testcluster"} {
		testkit.Check(t, filepath.WalkDir(filepath.Join(root, source), func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				known.WriteString(testkit.ReadFile(t, path))
			}
			return err
		}))
	}
	for _, page := range pages(t) {
		for _, match := range regexp.MustCompile(`KVREGISTRY_([A-Z_]+)`).FindAllStringSubmatch(testkit.ReadFile(t, page), -1) {
			// The plug-ins name a variable by its suffix. Kubernetes sets KVREGISTRY_PORT, which the manual warns of.
			if match[1] != "PORT" && !strings.Contains(known.String(), match[0]) && !strings.Contains(known.String(), `"`+match[1]+`"`) {
				t.Errorf("%s names %s, which nothing reads", page, match[0])
			}
		}
	}
}
