//go:build compat

package compat

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// routeFacts lists the routes of an OpenAPI document with their parameters, statuses, headers and fields.
func routeFacts(document object) []string {
	r := &openAPIReader{document: document}
	for path, item := range members(document["paths"]) {
		for method, operation := range members(item) {
			if members(operation)["responses"] != nil {
				r.operation(method+" "+path, members(operation), elements(members(item)["parameters"]))
			}
		}
	}
	return r.facts
}

type openAPIReader struct {
	document object
	facts    []string
}

func members(v any) object {
	m, _ := v.(object)
	return m
}

// elements takes a single value as a list of one.
func elements(v any) []any {
	if list, ok := v.([]any); ok || v == nil {
		return list
	}
	return []any{v}
}

func (r *openAPIReader) add(format string, args ...any) {
	r.facts = append(r.facts, fmt.Sprintf(format, args...))
}

// resolve follows $ref, so that moving or renaming a component changes no fact.
func (r *openAPIReader) resolve(v any) object {
	ref, ok := members(v)["$ref"].(string)
	if !ok {
		return members(v)
	}
	target := r.document
	for _, step := range strings.Split(ref, "/")[1:] {
		target = members(target[step])
	}
	return r.resolve(target)
}

func (r *openAPIReader) operation(route string, operation object, sharedParameters []any) {
	r.add("%s", route)
	for _, v := range slices.Concat(sharedParameters, elements(operation["parameters"])) {
		parameter := r.resolve(v)
		r.schema(fmt.Sprint(route, " ", parameter["in"], " ", parameter["name"]), parameter["schema"], "requires")
		if parameter["required"] == true {
			r.add("%s requires %s", route, parameter["name"])
		}
	}
	request := r.resolve(operation["requestBody"])
	if request["required"] == true {
		r.add("%s requires a body", route)
	}
	for mediaType, content := range members(request["content"]) {
		r.schema(route+" request "+mediaType, members(content)["schema"], "requires")
	}
	for status, v := range members(operation["responses"]) {
		reply, at := r.resolve(v), route+" reply "+status
		r.add("%s", at)
		for header := range members(reply["headers"]) {
			r.add("%s header %s", at, header)
		}
		for mediaType, content := range members(reply["content"]) {
			r.schema(at+" "+mediaType, members(content)["schema"], "always has")
		}
	}
}

// schema describes a value and all that it holds. A required field is a demand in a request and
// a promise in a reply, so the caller gives the verb for it.
func (r *openAPIReader) schema(at string, v any, required string) {
	s := r.resolve(v)
	if s == nil {
		return
	}
	r.add("%s", at)
	for _, kind := range slices.Concat(elements(s["type"]), elements(s["enum"]), elements(s["const"])) {
		r.add("%s can be %v", at, kind)
	}
	for _, name := range elements(s["required"]) {
		r.add("%s %s %s", at, required, name)
	}
	for name, field := range members(s["properties"]) {
		r.schema(at+"."+name, field, required)
	}
	r.schema(at+"[]", s["items"], required)
	r.schema(at+".*", s["additionalProperties"], required)
	r.schema(at, s["contentSchema"], required)
	for _, variant := range slices.Concat(elements(s["oneOf"]), elements(s["anyOf"]), elements(s["allOf"])) {
		name := ""
		if event := members(members(r.resolve(variant)["properties"])["event"])["const"]; event != nil {
			name = fmt.Sprintf("(%s)", event)
		}
		r.schema(at+name, variant, required)
	}
}

func TestTheRouteCheckAllowsOnlyAdditions(t *testing.T) {
	const original = `{"paths": {"/a": {"put": {
		"parameters": [{"in": "query", "name": "q", "schema": {"enum": ["x"]}}],
		"requestBody": {"content": {"json": {"schema": {"required": ["in"], "properties": {"in": {}, "optional": {}}}}}},
		"responses": {"200": {"content": {"json": {"schema": {"$ref": "#/components/Reply"}}}}}}}},
		"components": {"Reply": {"required": ["out"], "properties": {"out": {"type": "string"}}}}}`
	facts := func(text string) []string { return routeFacts(decode(t, []byte(text)).(object)) }
	checkEdits(t, original, func(edited string) string { return strings.Join(broken(facts(original), facts(edited)), "\n") },
		edit{`"paths": {`, `"paths": {"/b": {"get": {"responses": {}}}, `, ""},
		edit{`"optional": {}`, `"optional": {}, "new": {"required": ["part"]}`, ""},
		edit{`["in"]`, `[]`, ""},
		edit{`["x"]`, `["x", "y"]`, ""},
		edit{`["x"]`, `["y"]`, "gone: put /a query q can be x"},
		edit{`"put"`, `"post"`, "gone: put /a"},
		edit{`"name": "q"`, `"name": "q", "required": true`, "new: put /a requires q"},
		edit{`["in"]`, `["in", "optional"]`, "new: put /a request json requires optional"},
		edit{`, "optional": {}`, ``, "gone: put /a request json.optional"},
		edit{`["out"]`, `[]`, "gone: put /a reply 200 json always has out"},
		edit{`"string"`, `"integer"`, "gone: put /a reply 200 json.out can be string"})
}
