// Command openapi writes api/openapi.json: the routes of api/openapi.yaml, with schemas generated from the Go types.
// `go generate ./api` runs it.
package main

import (
	"bytes"
	"encoding/json"
	"log"
	"os"

	"go.yaml.in/yaml/v3"
)

// The paths are from the module's root, which is where the library needs to be to find doc comments.
const (
	sourcePath   = "api/openapi.yaml"
	documentPath = "api/openapi.json"
)

// document has the members of an OpenAPI document in their usual order. It drops x-anchors.
type document struct {
	OpenAPI    string                    `json:"openapi"`
	Info       any                       `json:"info"`
	Servers    any                       `json:"servers"`
	Tags       any                       `json:"tags"`
	Paths      any                       `json:"paths"`
	Components map[string]map[string]any `json:"components"`
}

func main() {
	if err := os.Chdir(".."); err != nil {
		log.Fatal(err)
	}
	text, err := generate()
	if err != nil {
		log.Fatal(err)
	}
	if err := os.WriteFile(documentPath, text, 0o644); err != nil {
		log.Fatal(err)
	}
}

func generate() ([]byte, error) {
	source, err := os.ReadFile(sourcePath)
	if err != nil {
		return nil, err
	}
	var doc document
	if err := yaml.Unmarshal(source, &doc); err != nil {
		return nil, err
	}
	schemas, err := reflectSchemas()
	if err != nil {
		return nil, err
	}
	for name, schema := range schemas {
		doc.Components["schemas"][name] = schema
	}
	text, err := json.MarshalIndent(doc, "", "  ")
	return append(bytes.ReplaceAll(text, []byte(`"`+defs), []byte(`"#/components/schemas/`)), '\n'), err
}
