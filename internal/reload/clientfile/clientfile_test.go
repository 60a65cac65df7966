package clientfile

import (
	"encoding/hex"
	"encoding/json"
	"reflect"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

type vector[T any] struct {
	Name, Text, Hex, Error string
	Value                  T
}

func TestSharedVectors(t *testing.T) {
	var file struct {
		Token   []vector[string]
		Servers []vector[[]string]
	}
	testkit.Check(t, json.Unmarshal([]byte(testkit.ReadFile(t, "../../../testdata/client-files.json")), &file))
	check(t, file.Token, parseToken)
	check(t, file.Servers, parseServers)
}

func check[T any](t *testing.T, vectors []vector[T], parse func([]byte) (T, error)) {
	if len(vectors) == 0 {
		t.Fatal("there are no cases")
	}
	for _, v := range vectors {
		data, err := hex.DecodeString(v.Hex)
		testkit.Check(t, err)
		got, err := parse(append(data, v.Text...))
		message := ""
		if err != nil {
			message = err.Error()
		}
		if !reflect.DeepEqual(got, v.Value) || message != v.Error {
			t.Errorf("%s: got %v and %q, want %v and %q", v.Name, got, message, v.Value, v.Error)
		}
	}
}
