package api

import (
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/registry"
)

func TestOpenAPIListsEveryRouteWithItsRoleAndParameters(t *testing.T) {
	t.Parallel()
	reg, err := registry.Open(t.Context(), registry.Options{DataDir: t.TempDir()})
	testkit.Check(t, err)
	defer reg.Close()
	s := New(reg, Options{})

	template := strings.NewReplacer(":ns", "{namespace}", ":name", "{name}", ":lease", "{lease}", ":host", "{host}")
	served := map[string]string{}
	for _, rt := range s.echo.Routes() {
		if dashboard := rt.Path == "/" || path.Dir(rt.Path) == "/dashboard"; !dashboard && rt.Method != http.MethodHead {
			served[rt.Method+" "+template.Replace(rt.Path)] = "public, with []"
		}
	}
	for _, rt := range s.routes() {
		served[rt.method+" "+template.Replace(rt.path)] = fmt.Sprintf("%s for [%s], with %v", rt.operation, rt.role, paramSet(rt.params))
	}
	if diff := cmp.Diff(served, documentedRoutes(t)); diff != "" {
		t.Errorf("(-the server +openapi.json)\n%s", diff)
	}
}

func documentedRoutes(t *testing.T) map[string]string {
	type parameter struct {
		Ref      string `json:"$ref"`
		Name, In string
	}
	type operation struct {
		OperationID string
		Security    []struct{ Token []string }
		Parameters  []parameter
	}
	var doc struct {
		Paths      map[string]struct{ Get, Put, Post, Patch, Delete *operation }
		Components struct{ Parameters map[string]parameter }
	}
	data, _ := pages.ReadFile("openapi.json")
	if err := json.Unmarshal(data, &doc); err != nil {
		t.Fatal(err)
	}
	routes := map[string]string{}
	for template, item := range doc.Paths {
		for method, op := range map[string]*operation{"GET": item.Get, "PUT": item.Put, "POST": item.Post, "PATCH": item.Patch, "DELETE": item.Delete} {
			if op == nil {
				continue
			}
			var names []string
			for _, p := range op.Parameters {
				if p.Ref != "" {
					p = doc.Components.Parameters[path.Base(p.Ref)]
				}
				if p.In != "header" {
					names = append(names, p.Name)
				}
			}
			slices.Sort(names)
			access := "public"
			if len(op.Security) > 0 {
				access = fmt.Sprintf("%s for %v", op.OperationID, op.Security[0].Token)
			}
			routes[method+" "+template] = fmt.Sprintf("%s, with %v", access, names)
		}
	}
	return routes
}
