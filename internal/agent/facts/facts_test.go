package facts_test

import (
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/facts"
)

func TestFactsKeepAWholeSpec(t *testing.T) {
	want := engine.Spec{
		Role: engine.Prefill, Model: engine.Model{Name: "m", MLA: new(false)}, Parallel: engine.Parallel{PP: 2, PPLayers: []int{1, 2}},
		Labels: map[string]string{"example.com/zone": "a", "empty": ""}, Bootstrap: &engine.HostPort{Host: "h", Port: 1},
		Features: []string{"a", "b.c"}, Workerless: true, Extra: []byte(`{"big":18446744073709551615,"text":"<a&b>"}`),
	}
	got, err := facts.Of(want, func(string) string { return "" }).Spec()
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("%v\n%s", err, diff)
	}
}

func TestAModelsURLLosesItsCredentials(t *testing.T) {
	for given, want := range map[string]string{
		"redis://user:hunter2@store:6379/m":        "redis://store:6379/m",
		"redis://:p@ss@store/m":                    "redis://store/m",
		"s3://AKIA:se/cr#et@bucket/m":              "s3://bucket/m",
		"https://token@host/m":                     "https://host/m",
		"https://host/m?v=2&X-Amz-Signature=a@b&n": "https://host/m?v=2&X-Amz-Signature=xxxxx&n",
		"s3://bucket/draft@v2":                     "s3://bucket/draft@v2",
		"http://[::1]:9000/draft@v2":               "http://[::1]:9000/draft@v2",
		"org/draft@v2":                             "org/draft@v2",
	} {
		f := facts.Of(engine.Spec{Model: engine.Model{Name: given}, KV: engine.KV{ModelPath: given, DraftModel: given}},
			func(string) string { return "" })
		f.Redact()
		if got, _ := f.Spec(); got.Model.Name != want || got.KV.ModelPath != want || got.KV.DraftModel != want {
			t.Errorf("%s: got %+v, want %s", given, got, want)
		}
	}
}
