package main

import (
	"context"
	"fmt"
	"net/http"
	"os/exec"
	"strings"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// startConsul starts one server, in memory and on loopback, and names it by its
// version. It returns nil if there is no consul on PATH.
func (b *bench) startConsul(ctx context.Context) (*process, error) {
	binary, _ := exec.LookPath("consul")
	if binary == "" {
		return nil, nil
	}
	version, err := exec.CommandContext(ctx, binary, "version").Output()
	if err != nil {
		return nil, fmt.Errorf("consul version: %w", err)
	}
	a, err := b.freeAddresses(2)
	if err != nil {
		return nil, err
	}
	// Gossip also needs the UDP port, which a reservation holds.
	gossip, err := testkit.ReservePort()
	if err != nil {
		return nil, err
	}
	gossip.Close()
	name, _, _ := strings.Cut(string(version), "\n")
	ports := fmt.Sprintf("http = %s, server = %s, serf_lan = %s, serf_wan = -1, dns = -1, grpc = -1", portOf(a[0]), portOf(a[1]), portOf(gossip.Addr))
	elected := func() error {
		_, err := fetch(a[0], request(http.MethodPut, "/v1/kv/ready", "", nil))
		return err
	}
	p, err := b.start(ctx, a[0], elected, binary, "agent", "-dev", "-node", "bench", "-bind", "127.0.0.1", "-client", "127.0.0.1", "-log-level", "err",
		"-hcl", "disable_update_check = true", "-hcl", "connect { enabled = false }", "-hcl", "ports { "+ports+" }")
	if err != nil {
		return nil, err
	}
	p.name = name
	return p, nil
}
