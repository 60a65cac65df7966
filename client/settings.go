package client

import (
	"cmp"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/kvregistry/kvregistry/internal/reload"
	"github.com/kvregistry/kvregistry/internal/reload/clientfile"
)

const (
	// pollInterval is the least time between two reads of a token file or a server file.
	pollInterval = time.Second
	// pollTimeout is how long a request waits for such a read. A file system that hangs must not stop renewals.
	pollTimeout = 100 * time.Millisecond
)

func tokenSetting(o Options, log *slog.Logger) (func() string, error) {
	token, path := valueOrFile(o.Token, o.TokenFile, "KVREGISTRY_TOKEN")
	if path != "" {
		return followFile(clientfile.Token(path), log)
	}
	token = strings.TrimSpace(token)
	if strings.ContainsFunc(token, unicode.IsControl) {
		return nil, errors.New("the token has a line break or another control character in it")
	}
	return func() string { return token }, nil
}

func serversSetting(o Options, log *slog.Logger) (func() []string, error) {
	list, path := valueOrFile(strings.Join(o.Servers, ","), o.ServerFile, "KVREGISTRY_SERVER")
	if path != "" {
		return followFile(clientfile.Servers(path), log)
	}
	servers, err := clientfile.ParseServers(cmp.Or(list, "http://127.0.0.1:7600"))
	return func() []string { return servers }, err
}

// valueOrFile falls back on the two variables only if neither option is given.
func valueOrFile(value, path, variable string) (string, string) {
	if value == "" && path == "" {
		return os.Getenv(variable), strings.TrimSpace(os.Getenv(variable + "_FILE"))
	}
	return value, path
}

// followFile returns a function that gives the file's last good value. It polls as it is
// called, so that a client has no goroutine to stop.
func followFile[T any](source reload.Source[T], log *slog.Logger) (func() T, error) {
	file, err := openFile(source, log)
	if err != nil {
		return nil, err
	}
	var (
		mu       sync.Mutex
		polledAt = time.Now()
		polled   = make(chan struct{})
	)
	close(polled)
	return func() T {
		mu.Lock()
		if time.Since(polledAt) >= pollInterval && isClosed(polled) {
			polledAt, polled = time.Now(), make(chan struct{})
			go func(done chan struct{}) {
				defer close(done)
				file.poll()
			}(polled)
		}
		done, timeLeft := polled, time.Until(polledAt.Add(pollTimeout))
		mu.Unlock()
		if timeLeft > 0 {
			select {
			case <-done:
			case <-time.After(timeLeft):
			}
		}
		return file.Get()
	}, nil
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// loggedFile is a value from files, whose changes and faults are logged.
type loggedFile[T any] struct {
	*reload.Value[T]
	what string
	log  *slog.Logger
}

func openFile[T any](source reload.Source[T], log *slog.Logger) (loggedFile[T], error) {
	for i, path := range source.Paths {
		// The process may change its directory later.
		if absolute, err := filepath.Abs(path); err == nil {
			source.Paths[i] = absolute
		}
	}
	value, err := reload.Open(source)
	return loggedFile[T]{value, source.What, log}, err
}

// poll reads the files, and returns the last good value.
func (f loggedFile[T]) poll() T {
	if changed, err := f.Poll(); err != nil {
		f.log.Warn("keeping the previous "+f.what, "error", err)
	} else if changed {
		f.log.Info("reloaded the " + f.what)
	}
	return f.Get()
}
