package api_test

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestEveryFileOfTheDashboardIsServedWithItsTypeAndPolicy(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	files, _ := filepath.Glob("dashboard/*")
	if len(files) == 0 {
		t.Fatal("the dashboard has no files")
	}
	for _, file := range files {
		path := "/" + strings.TrimPrefix(file, "dashboard/index.html")
		res, err := c.open(t.Context(), http.MethodGet, path, nil)
		if err != nil {
			t.Fatal(err)
		}
		res.Body.Close()
		info, _ := os.Stat(file)
		if res.ContentLength != info.Size() || res.Header.Get("Content-Type") == "" ||
			!strings.Contains(res.Header.Get("Content-Security-Policy"), "frame-ancestors 'none'") {
			t.Errorf("%s: %s with %v", path, res.Status, res.Header)
		}
		res, err = c.with("If-None-Match", res.Header.Get("ETag")).open(t.Context(), http.MethodGet, path, nil)
		if err != nil || res.StatusCode != http.StatusNotModified {
			t.Fatalf("%s again: %v %v", path, res, err)
		}
		res.Body.Close()
	}
}
