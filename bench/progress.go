package main

import (
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/term"
)

// progress keeps one line current on a terminal, and adds one now and then to a log.
type progress struct {
	began    time.Time
	terminal bool
	stopped  chan struct{}
	running  sync.WaitGroup

	mu            sync.Mutex
	measure, step string
}

const eraseLine = "\r\x1b[K"

func newProgress() *progress {
	p := &progress{began: time.Now(), terminal: term.IsTerminal(int(os.Stderr.Fd())), stopped: make(chan struct{})}
	interval := 15 * time.Second
	if p.terminal {
		interval = 500 * time.Millisecond
	}
	p.running.Go(func() {
		for {
			select {
			case <-p.stopped:
				return
			case <-time.After(interval):
				p.show()
			}
		}
	})
	return p
}

func (p *progress) show() {
	p.mu.Lock()
	defer p.mu.Unlock()
	seconds := int(time.Since(p.began).Seconds())
	line := fmt.Sprintf("[%d:%02d] %s: %s", seconds/60, seconds%60, p.measure, p.step)
	if p.terminal {
		fmt.Fprintf(os.Stderr, "%s%.79s", eraseLine, line)
	} else {
		fmt.Fprintln(os.Stderr, line)
	}
}

func (p *progress) begin(measure string) {
	p.mu.Lock()
	p.measure, p.step = measure, "starting"
	p.mu.Unlock()
	p.show()
}

func (p *progress) at(format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.step = fmt.Sprintf(format, args...)
}

// print writes to standard output, in place of the progress line.
func (p *progress) print(text string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.terminal {
		fmt.Fprint(os.Stderr, eraseLine)
	}
	fmt.Print(text)
}

func (p *progress) stop() {
	close(p.stopped)
	p.running.Wait()
	p.print("")
}
