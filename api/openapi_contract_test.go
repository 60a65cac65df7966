package api_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"mime"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
)

// contract checks exchanges against openapi.json, and remembers which parts of
// it they have shown to be true. Places in it are JSON pointers.
type contract struct {
	doc        any
	operations map[string]contractOperation

	mu       sync.Mutex
	compiler *jsonschema.Compiler
	shown    map[string]bool
}

type contractOperation struct{ method, template, at string }

func loadContract(t *testing.T) *contract {
	data, err := os.ReadFile("openapi.json")
	if err != nil {
		t.Fatal(err)
	}
	c := &contract{operations: map[string]contractOperation{}, compiler: jsonschema.NewCompiler(), shown: map[string]bool{}}
	c.doc, err = jsonschema.UnmarshalJSON(bytes.NewReader(data))
	if err != nil {
		t.Fatal(err)
	}
	c.compiler.AssertFormat()
	if err := c.compiler.AddResource("openapi.json", c.doc); err != nil {
		t.Fatal(err)
	}
	for template := range c.object("#/paths") {
		item := pointerTo("#/paths", template)
		for method := range c.object(item) {
			if id, ok := c.object(item + "/" + method)["operationId"].(string); ok {
				c.operations[id] = contractOperation{strings.ToUpper(method), template, item + "/" + method}
			}
		}
	}
	return c
}

func pointerTo(parent, key string) string { return parent + "/" + strings.ReplaceAll(key, "/", "~1") }

// object returns nil where the document has none.
func (c *contract) object(at string) map[string]any {
	node := c.doc
	for _, key := range strings.Split(at, "/")[1:] {
		if list, ok := node.([]any); ok {
			i, _ := strconv.Atoi(key)
			node = list[i]
		} else {
			parent, _ := node.(map[string]any)
			node = parent[strings.ReplaceAll(key, "~1", "/")]
		}
	}
	found, _ := node.(map[string]any)
	return found
}

func (c *contract) resolve(at string) string {
	if ref, ok := c.object(at)["$ref"].(string); ok {
		return ref
	}
	return at
}

// leastRole returns the role that an operation under /v1 needs.
func (c *contract) leastRole(operation string) string {
	return c.object(c.operations[operation].at + "/security/0")["token"].([]any)[0].(string)
}

// queryParameters returns an operation's parameters, sorted.
func (c *contract) queryParameters(operation string) (names []string) {
	at := c.operations[operation].at
	listed, _ := c.object(at)["parameters"].([]any)
	for i := range listed {
		if p := c.object(c.resolve(fmt.Sprint(at, "/parameters/", i))); p["in"] == "query" {
			names = append(names, p["name"].(string))
		}
	}
	slices.Sort(names)
	return names
}

func (c *contract) checkReply(operation string, status int, header http.Header, body []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	listed := c.operations[operation].at + "/responses/" + strconv.Itoa(status)
	if c.object(listed) == nil {
		return fmt.Errorf("status %d is not documented", status)
	}
	at := c.resolve(listed)
	c.shown[listed], c.shown[at] = true, true
	for name := range c.object("#/components/headers") {
		documented, sent := c.object(at+"/headers/"+name) != nil, header.Get(name) != ""
		switch general := "#/components/headers/" + name; {
		case sent && documented:
			c.shown[general] = true
		case sent && strings.HasPrefix(c.operations[operation].template, "/v1/"):
			return fmt.Errorf("the header %s is not documented", name)
		case documented && c.object(general)["required"] == true:
			return fmt.Errorf("the header %s is missing", name)
		}
	}
	mediaType, _, _ := mime.ParseMediaType(header.Get("Content-Type"))
	content := pointerTo(at+"/content", mediaType)
	switch {
	case c.object(at+"/content") == nil && len(body) == 0:
		return nil
	case c.object(content) == nil:
		return fmt.Errorf("the content type %q is not documented", mediaType)
	case strings.HasSuffix(mediaType, "json"):
		return c.checkJSON(content+"/schema", body)
	}
	return nil
}

func (c *contract) checkRequest(operation string, body []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.checkJSON(c.operations[operation].at+"/requestBody/content/application~1json/schema", body)
}

func (c *contract) checkEvent(name string, data []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	const event = "#/components/schemas/Event"
	for i := range c.object(event)["oneOf"].([]any) {
		if at := fmt.Sprintf("%s/oneOf/%d", event, i); c.object(at + "/properties/event")["const"] == name {
			c.shown[at] = true
			return c.checkJSON(at+"/properties/data/contentSchema", data)
		}
	}
	return fmt.Errorf("the event %q is not documented", name)
}

func (c *contract) checkJSON(at string, data []byte) error {
	schema, err := c.compiler.Compile("openapi.json" + strings.NewReplacer("{", "%7B", "}", "%7D").Replace(at))
	if err != nil {
		return err
	}
	value, err := jsonschema.UnmarshalJSON(bytes.NewReader(data))
	if err != nil {
		return err
	}
	return errors.Join(schema.Validate(value), c.walk(at, value))
}

// walk refuses fields that the schema does not name. The schemas of replies
// allow them, so that generated clients survive an upgrade.
func (c *contract) walk(at string, value any) (err error) {
	at = c.resolve(at)
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			err = errors.Join(err, c.walk(at+"/items", item))
		}
	case map[string]any:
		if c.object(at+"/properties") == nil {
			return nil
		}
		for name, field := range value {
			property := pointerTo(at+"/properties", name)
			if c.object(property) == nil {
				return fmt.Errorf("%s is not documented", property)
			}
			err = errors.Join(err, c.walk(property, field))
		}
	}
	return err
}

// unshown lists the headers, events and statuses that no exchange has had. They are written by hand, unlike the fields.
func (c *contract) unshown() []string {
	const schemas = "#/components/schemas/"
	var all []string
	members := func(at string) {
		for name := range c.object(at) {
			all = append(all, at+"/"+name)
		}
	}
	members("#/components/headers")
	members("#/components/responses")
	for i := range c.object(schemas + "Event")["oneOf"].([]any) {
		all = append(all, schemas+"Event/oneOf/"+strconv.Itoa(i))
	}
	for _, op := range c.operations {
		for status := range maps.Keys(c.object(op.at + "/responses")) {
			// Load and faults can bring these to almost any operation, so once each is enough.
			if !slices.Contains([]string{"413", "429", "503", "507"}, status) {
				all = append(all, op.at+"/responses/"+status)
			}
		}
	}
	slices.Sort(all)
	return slices.DeleteFunc(all, func(at string) bool { return c.shown[at] })
}

func TestOpenAPICheckCatchesRepliesThatDiffer(t *testing.T) {
	t.Parallel()
	c := loadContract(t)
	plain := http.Header{"Content-Type": {"application/json"}}
	problem := http.Header{"Content-Type": {"application/problem+json"}}
	for _, tc := range []struct {
		want   string
		status int
		header http.Header
		body   string
	}{
		{"missing property 'seq'", 200, plain, `{"ttl_seconds": 1}`},
		{"want integer", 200, plain, `{"ttl_seconds": "1", "seq": 0}`},
		{"lease is not documented", 200, plain, `{"ttl_seconds": 1, "seq": 0, "lease": ""}`},
		{"status 201", 201, plain, `{}`},
		{"content type", 404, plain, `{}`},
		{"Retry-After is missing", 503, problem, `{}`},
		{"must be one of", 404, problem, `{"type": "", "title": "", "status": 404, "code": "down", "detail": ""}`},
	} {
		if err := c.checkReply("renew", tc.status, tc.header, []byte(tc.body)); err == nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%d %s: got %v, want %q", tc.status, tc.body, err, tc.want)
		}
	}
}
