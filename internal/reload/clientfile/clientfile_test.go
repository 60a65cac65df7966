package clientfile

import (
	"encoding/hex"
	"reflect"
	"testing"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/textfile"
)

type vector[T any] struct {
	Name, Text, Hex, Error string
	Value                  T
}

func TestSharedVectors(t *testing.T) {
	var file struct {
		Token         []vector[string]
		Servers, List []vector[[]string]
	}
	text := testkit.ReadFile(t, "../../../testdata/client-files.json")
	testkit.Check(t, json.Unmarshal([]byte(text), &file, json.MatchCaseInsensitiveNames(true)))
	check(t, file.Token, func(data []byte) (string, error) { return parseToken(words(data)) })
	check(t, file.Servers, func(data []byte) ([]string, error) { return parseServers(words(data)) })
	check(t, file.List, func(data []byte) ([]string, error) { return ParseServers(string(data)) })
}

func check[T any](t *testing.T, vectors []vector[T], parse func([]byte) (T, error)) {
	if len(vectors) == 0 {
		t.Fatal("there are no cases")
	}
	for _, v := range vectors {
		data, err := hex.DecodeString(v.Hex)
		testkit.Check(t, err)
		got, err := parse(textfile.ToUTF8(append(data, v.Text...)))
		message := ""
		if err != nil {
			message = err.Error()
		}
		if !reflect.DeepEqual(got, v.Value) || message != v.Error {
			t.Errorf("%s: got %v and %q, want %v and %q", v.Name, got, message, v.Value, v.Error)
		}
	}
}
