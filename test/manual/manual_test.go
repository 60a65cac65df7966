// Package manual_test checks the README and the docs against the product.
package manual_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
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
	if len(top) == 0 || len(docs) == 0 {
		t.Fatal("the pages were not found")
	}
	return append(top, docs...)
}

// The comment after each command is a piece of what it must print.
func TestTheReadmesWalkThroughWorksTwice(t *testing.T) {
	t.Parallel()
	_, section, _ := strings.Cut(testkit.ReadFile(t, root+"/README.md"), "## Try it with curl")
	script := regexp.MustCompile("(?s)```sh\n(.*?)```").FindStringSubmatch(section)[1]
	script = strings.ReplaceAll(script, "http://127.0.0.1:7600", registrytest.Serve(t).URL)
	commented := regexp.MustCompile(`(?m)^((?:curl|register) .*?) +# (.*)$`)
	steps := commented.FindAllStringSubmatch(script, -1)
	if len(steps) < 5 {
		t.Fatalf("found only %d steps", len(steps))
	}
	for range 2 {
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

func TestEveryFlagOfServeIsInTheManual(t *testing.T) {
	help, err := exec.Command(registrytest.Binary(t), "serve", "--help").Output()
	flags := regexp.MustCompile(`(?m)^ {6}(--[a-z-]+)`).FindAllStringSubmatch(string(help), -1)
	if err != nil || len(flags) == 0 {
		t.Fatalf("%v: %s", err, help)
	}
	var manual strings.Builder
	for _, page := range pages(t) {
		manual.WriteString(testkit.ReadFile(t, page))
	}
	for _, flag := range flags {
		if !regexp.MustCompile(flag[1] + "[ `]").MatchString(manual.String()) {
			t.Errorf("no page mentions %s", flag[1])
		}
	}
}
