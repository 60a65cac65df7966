package logging

import (
	"io"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

func TestLinesThatNobodyReadsAreDroppedCountedAndOwnedUpTo(t *testing.T) {
	reader, writer := io.Pipe()
	q, line := &queue{out: writer}, []byte(strings.Repeat("x", 1<<20-1)+"\n")
	before := Lost()
	for range 20 {
		_, _ = q.Write(line)
	}
	dropped := int(Lost() - before)
	drained := q.drained
	go func() { <-drained; _ = writer.Close() }()
	out, err := io.ReadAll(reader)
	testkit.Check(t, err)
	if kept := strings.Count(string(out), "x\n"); dropped < 12 || kept != 20-dropped || !strings.Contains(string(out), "log lines were lost") {
		t.Errorf("%d lines were kept, and %d counted as lost", kept, dropped)
	}
}
