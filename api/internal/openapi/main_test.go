package main

import (
	"encoding/json"
	"os"
	"path"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func generated(t *testing.T) []byte {
	t.Chdir("../../..")
	text, err := generate()
	if err != nil {
		t.Fatal(err)
	}
	return text
}

func TestTheDocumentIsCurrent(t *testing.T) {
	want := generated(t)
	got, err := os.ReadFile(documentPath)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(string(got), string(want)); diff != "" {
		t.Errorf("run `go generate ./api`:\n%s", diff)
	}
}

func TestEveryFieldIsDescribed(t *testing.T) {
	type schema struct {
		Ref         string `json:"$ref"`
		Description string
		Items       *schema
		Properties  map[string]*schema
	}
	var doc struct {
		Components struct{ Schemas map[string]schema }
	}
	if err := json.Unmarshal(generated(t), &doc); err != nil {
		t.Fatal(err)
	}
	for name, s := range doc.Components.Schemas {
		for field, property := range s.Properties {
			ref := property.Ref
			if property.Items != nil {
				ref = property.Items.Ref
			}
			if property.Description == "" && doc.Components.Schemas[path.Base(ref)].Description == "" {
				t.Errorf("%s.%s needs a doc comment, as its schema has no description either", name, field)
			}
		}
	}
}
