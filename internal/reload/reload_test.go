package reload

import (
	"errors"
	"os"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// openText opens a file that holds "first". An empty one is bad.
func openText(t *testing.T, quiet time.Duration) (v *Value[string], path string, write func(text string, age time.Duration)) {
	path = testkit.WriteFile(t, t.TempDir(), "file", "first")
	v, err := Open(Source[string]{What: "text", Paths: []string{path}, Quiet: quiet, Parse: func(files [][]byte) (string, error) {
		if len(files[0]) == 0 {
			return "", errors.New("empty")
		}
		return string(files[0]), nil
	}})
	testkit.Check(t, err)
	return v, path, func(text string, age time.Duration) {
		testkit.Check(t, os.WriteFile(path, []byte(text), 0o600))
		testkit.Check(t, os.Chtimes(path, time.Time{}, time.Now().Add(-age)))
	}
}

func expect(t *testing.T, v *Value[string], want string, wantErrors int) {
	t.Helper()
	errs := 0
	for range 3 {
		if _, err := v.Poll(); err != nil {
			errs++
		}
	}
	if v.Get() != want || errs != wantErrors {
		t.Errorf("got %q and %d errors, want %q and %d", v.Get(), errs, want, wantErrors)
	}
}

func TestABadFileKeepsTheValueAndIsReportedOnce(t *testing.T) {
	v, path, write := openText(t, 0)
	testkit.Check(t, os.Remove(path))
	expect(t, v, "first", 1)
	write("", 0)
	expect(t, v, "first", 1)
	write("second", 0)
	expect(t, v, "second", 0)
	write("", 0)
	expect(t, v, "second", 1)
}

func TestAByteOrderMarkIsDecoded(t *testing.T) {
	v, _, write := openText(t, 0)
	for text, want := range map[string]string{"\ufeff-----BEGIN": "-----BEGIN", "\xff\xfea\x00\xe9\x00": "aé", "\xfe\xff\x00b": "b"} {
		write(text, 0)
		expect(t, v, want, 0)
	}
}

func TestAFileThatIsBeingWrittenDoesNotCount(t *testing.T) {
	v, _, write := openText(t, time.Hour)
	write("", 0)
	expect(t, v, "first", 0)
	write("sec", 0)
	expect(t, v, "first", 0)
	write("second", 2*time.Hour)
	expect(t, v, "second", 0)
}

func TestAFileFromTheFutureCountsInTime(t *testing.T) {
	v, _, write := openText(t, 10*time.Millisecond)
	write("second", -time.Hour)
	testkit.Eventually(t, "the change is taken", func() bool {
		changed, _ := v.Poll()
		return changed
	})
	expect(t, v, "second", 0)
}
