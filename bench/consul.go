package main

import (
	"context"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
)

// startConsul starts one server, in memory and on loopback, and names it by its
// version. It returns nil if there is no consul on PATH.
func (b *bench) startConsul(ctx context.Context) *process {
	binary, _ := exec.LookPath("consul")
	if binary == "" {
		return nil
	}
	version, err := exec.CommandContext(ctx, binary, "version").Output()
	if err != nil {
		failf("consul version: %w", err)
	}
	api, server, gossip := b.freePort(), b.freePort(), b.freePort()
	gossip.Close() // Gossip also needs the UDP port, which a reservation holds.
	ports := fmt.Sprintf("http = %d, server = %d, serf_lan = %d, serf_wan = -1, dns = -1, grpc = -1", api.Number, server.Number, gossip.Number)
	elected := func() error {
		_, err := fetch(api.Addr, request(http.MethodPut, "/v1/kv/ready", "", nil))
		return err
	}
	p := b.start(ctx, api, elected, binary, "agent", "-dev", "-node", "bench", "-bind", "127.0.0.1", "-client", "127.0.0.1", "-log-level", "err",
		"-hcl", "disable_update_check = true", "-hcl", "connect { enabled = false }", "-hcl", "ports { "+ports+" }")
	p.name, _, _ = strings.Cut(string(version), "\n")
	return p
}
