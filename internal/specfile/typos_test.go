package specfile

import (
	"strings"
	"testing"
)

func TestAColonWithoutItsSpaceIsNamed(t *testing.T) {
	for _, text := range []string{"labels: {zone:a}", "labels: {zone=a}", "extra: {a: 1, rev:2}", "parallel: {tp:2}"} {
		if _, err := parse([]byte(text), false); err == nil || !strings.Contains(err.Error(), "a space after the colon") {
			t.Errorf("%s: %v", text, err)
		}
	}
}

func TestExtraKeepsLeadingZeros(t *testing.T) {
	f, err := parse([]byte("extra: {rev: 0123456, other: 0189, count: 10, zero: 0, half: 0.5}"), false)
	if want := `{"rev":"0123456","other":"0189","count":10,"zero":0,"half":0.5}`; err != nil || string(f.Extra) != want {
		t.Errorf("got %+v and %v, want %s", f, err, want)
	}
}
