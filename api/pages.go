package api

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"net/http"
	"path"
	"time"

	"github.com/labstack/echo/v4"
)

//go:generate go run ./internal/openapi

//go:embed openapi.json dashboard
var pages embed.FS

// pagePolicy lets the dashboard load its own files and call its own server, and
// nothing else. With Trusted Types and no policy, no string can become markup.
const pagePolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// mountPages serves the embedded files. They hold no data, so they need no token.
func (s *Server) mountPages() {
	files, _ := fs.Glob(pages, "dashboard/*") // The pattern is well formed.
	for _, file := range append(files, "openapi.json") {
		route := "/" + file
		if path.Base(file) == "index.html" {
			route = "/"
		}
		s.echo.Match([]string{http.MethodGet, http.MethodHead}, route, servePage(file))
	}
}

func servePage(file string) echo.HandlerFunc {
	content, _ := pages.ReadFile(file) // It is embedded.
	sum := sha256.Sum256(content)
	headers := map[string]string{
		// Not package mime, which believes the machine's own tables: a module of the wrong type does not load.
		"Content-Type": map[string]string{
			".html": "text/html; charset=utf-8",
			".css":  "text/css; charset=utf-8",
			".js":   "text/javascript; charset=utf-8",
			".svg":  "image/svg+xml",
			".json": "application/json",
		}[path.Ext(file)],
		// Browsers ask each time, so that an upgrade never mixes two versions' modules.
		"Cache-Control":              "no-cache",
		"Etag":                       fmt.Sprintf(`"%x"`, sum[:12]),
		"Content-Security-Policy":    pagePolicy,
		"Cross-Origin-Opener-Policy": "same-origin",
		"Referrer-Policy":            "same-origin",
		"X-Content-Type-Options":     "nosniff",
		"X-Frame-Options":            "DENY",
	}
	return func(c echo.Context) error {
		for name, value := range headers {
			c.Response().Header().Set(name, value)
		}
		http.ServeContent(c.Response(), c.Request(), "", time.Time{}, bytes.NewReader(content))
		return nil
	}
}
