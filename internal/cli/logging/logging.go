// Package logging makes the log of a long-running command.
package logging

import (
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/term"
)

// Options are the log's flags. The zero value is level info, as text on a
// terminal and as JSON elsewhere.
type Options struct{ Level, Format string }

// New returns a logger that writes to f in the background, so that a log that nobody
// reads stops nothing. The process must call Flush before it exits.
func New(f *os.File, opts Options) (zerolog.Logger, error) {
	level, known := map[string]zerolog.Level{
		"debug": zerolog.DebugLevel, "": zerolog.InfoLevel, "info": zerolog.InfoLevel,
		"warn": zerolog.WarnLevel, "warning": zerolog.WarnLevel, "error": zerolog.ErrorLevel,
	}[strings.ToLower(opts.Level)]
	if !known {
		return zerolog.Nop(), fmt.Errorf("--log-level is %q: want debug, info, warn or error", opts.Level)
	}
	terminal := term.IsTerminal(int(f.Fd()))
	text, known := map[string]bool{"": terminal, "auto": terminal, "text": true, "json": false}[strings.ToLower(opts.Format)]
	if !known {
		return zerolog.Nop(), fmt.Errorf("--log-format is %q: want auto, text or json", opts.Format)
	}
	var out io.Writer = f
	if text {
		out = zerolog.ConsoleWriter{Out: f, NoColor: !terminal, TimeFormat: time.TimeOnly}
	}
	// Go ends a process whose stderr has lost its reader, unless the signal is asked for.
	// Ignoring it instead would pass on to an agent's engine.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	q := &queue{out: out}
	current.Store(q)
	return zerolog.New(q).Level(level).With().Timestamp().Logger(), nil
}
