package logging

import (
	"bytes"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
)

const (
	queueBytes = 4 << 20
	// flushTimeout is how long an exit waits for a reader that takes nothing.
	flushTimeout = time.Second
)

var (
	lost atomic.Int64
	// current is the queue of the process's log.
	current atomic.Pointer[queue]
)

// Lost returns how many lines were dropped, as nobody read the log or it could not be written.
func Lost() int64 { return lost.Load() }

// Flush waits for the queued lines to be written. A process calls it before it exits.
func Flush() {
	if q := current.Load(); q != nil {
		q.flush()
	}
}

// queue writes lines in the background, and drops them rather than make anyone wait.
type queue struct {
	out io.Writer

	mu    sync.Mutex
	lines [][]byte
	size  int
	// drained is closed when the writer has nothing left. It is nil while none runs.
	drained chan struct{}
	// gap is how many lines were dropped since the log last said so.
	gap int64
}

func (q *queue) Write(line []byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.size >= queueBytes {
		q.gap++
		lost.Add(1)
		return len(line), nil
	}
	q.lines, q.size = append(q.lines, bytes.Clone(line)), q.size+len(line)
	if q.drained == nil {
		q.drained = make(chan struct{})
		go q.drain()
	}
	return len(line), nil
}

// WriteLevel waits for the last words of a process.
func (q *queue) WriteLevel(level zerolog.Level, line []byte) (int, error) {
	n, err := q.Write(line)
	if level == zerolog.FatalLevel {
		q.flush()
	}
	return n, err
}

func (q *queue) drain() {
	for {
		lines, gap := q.take()
		if len(lines) == 0 {
			return
		}
		for _, line := range lines {
			if _, err := q.out.Write(line); err != nil {
				lost.Add(1)
			}
		}
		if gap > 0 {
			log := zerolog.New(q.out)
			log.Warn().Int64("lines", gap).Timestamp().Msg("log lines were lost, as nothing read them")
		}
	}
}

func (q *queue) take() (lines [][]byte, gap int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	lines, gap = q.lines, q.gap
	q.lines, q.size, q.gap = nil, 0, 0
	if len(lines) == 0 {
		close(q.drained)
		q.drained = nil
	}
	return lines, gap
}

func (q *queue) flush() {
	q.mu.Lock()
	drained := q.drained
	q.mu.Unlock()
	if drained != nil {
		select {
		case <-drained:
		case <-time.After(flushTimeout):
		}
	}
}
