package main

import (
	"context"
	"errors"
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

func (b *bench) startBare(ctx context.Context, body []byte) (*process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	addresses, err := b.freeAddresses(1)
	if err != nil {
		return nil, err
	}
	file := filepath.Join(b.scratch, "bare-"+portOf(addresses[0]))
	if err := os.WriteFile(file, body, 0o600); err != nil {
		return nil, err
	}
	return b.start(ctx, addresses[0], answers(addresses[0], "/"), self, bareCommand, addresses[0], file)
}
