package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/textfile"
)

const maxExportBytes = 512 << 20

// checkReplaceable refuses to write x over a backup that the registry may need, having lost its data.
func checkReplaceable(ctx context.Context, c *client.Client, path string, x *engine.Export, freshness client.Freshness) error {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil //nolint:nilerr // There is no backup to lose, and the write says what else is wrong.
	}
	old, err := readExport(path, nil)
	if err != nil || len(old.Engines)+len(old.Cordons) == 0 {
		return nil //nolint:nilerr // It is no backup.
	}
	var why string
	switch {
	case !freshness.Settled:
		why = "the registry is unsettled"
	case old.Epoch == x.Epoch:
	case len(x.Engines)+len(x.Cordons) == 0:
		why = "the registry is empty"
	case old.Epoch != "":
		if lacking, err := c.Import(ctx, old, true); err != nil || lacking.Changed > 0 {
			why = "the registry's data has been wiped or moved since, and lacks some of it"
		}
	}
	if why == "" {
		return nil
	}
	return fmt.Errorf("%s is kept, as %s: import it first, or export to another file", path, why)
}

func readExport(path string, stdin io.Reader) (*engine.Export, error) {
	source := stdin
	if path == "-" {
		path = "standard input"
	} else {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		source = file
	}
	x, err := parseExport(bufio.NewReader(source))
	if e, ok := errors.AsType[*engine.Error](err); ok {
		return nil, fmt.Errorf("%s is not a whole export, and nothing was imported: %s", path, e.Detail)
	}
	return x, err
}

func parseExport(source *bufio.Reader) (*engine.Export, error) {
	start, _ := source.Peek(source.Size()) // A short file is judged below.
	if text := bytes.TrimSpace(textfile.ToUTF8(start)); len(start) == source.Size() && !bytes.HasPrefix(text, []byte("{")) {
		return nil, engine.Errorf(engine.CodeInvalid, "it does not start as a JSON object")
	}
	data, err := io.ReadAll(io.LimitReader(source, maxExportBytes+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxExportBytes {
		return nil, engine.Errorf(engine.CodeTooLarge, "it is over %d MiB; export each namespace by itself", maxExportBytes>>20)
	}
	// Other limits on size are left to the server, whose flags set them.
	return engine.ParseExport(data, engine.Limits{Workers: 1 << 24, Depth: 1024})
}
