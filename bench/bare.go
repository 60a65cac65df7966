package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
)

// bareCommand makes this program the baseline: net/http writing fixed bytes.
const bareCommand = "serve-bare"

func serveBare(args []string) error {
	if len(args) != 2 {
		return errors.New("usage: " + bareCommand + " ADDRESS FILE")
	}
	body, err := os.ReadFile(args[1])
	if err != nil {
		return err
	}
	kind, length := []string{"application/json"}, []string{strconv.Itoa(len(body))}
	return http.ListenAndServe(args[0], http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		header := w.Header()
		header["Content-Type"], header["Content-Length"] = kind, length
		_, _ = w.Write(body)
	}))
}

func (b *bench) startBare(ctx context.Context, body []byte) *process {
	port := b.freePort()
	file := filepath.Join(b.scratch, fmt.Sprint("bare-", port.Number))
	check(os.WriteFile(file, body, 0o600))
	return b.start(ctx, port, answers(port.Addr, "/"), must(os.Executable()), bareCommand, port.Addr, file)
}
