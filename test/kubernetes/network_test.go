//go:build kubernetes

package kubernetes

import (
	"context"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// The pods' bridge is in the tests' own network namespace, which has no route out.
const (
	bridge       = "pods"
	gateway      = "192.0.2.1"
	serviceRange = "198.51.100.0/24"
)

var podsMade atomic.Int32

// ip runs commands of iproute2, after the words that enter a namespace.
func ip(commands string, enter ...string) error {
	words := append(enter, "ip", "-batch", "-")
	cmd := exec.Command(words[0], words[1:]...)
	cmd.Stdin = strings.NewReader(strings.ReplaceAll(commands, "; ", "\n") + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("ip %s: %w: %s", commands, err, out)
	}
	return nil
}

func makeBridge() error {
	// Without an address of its own, a bridge takes that of a port, and changes it as pods come and go.
	return ip(fmt.Sprintf("link add %[1]s address 02:00:00:00:00:01 type bridge; addr add %[2]s/24 dev %[1]s; link set %[1]s up; "+
		"route add local %[3]s dev lo", bridge, gateway, serviceRange))
}

// sandbox is a pod's network namespace, which lasts as long as its one process.
type sandbox struct {
	*testkit.Process
	ip string
}

func newSandbox(dir string) (*sandbox, error) {
	n := podsMade.Add(1)
	s := &sandbox{
		Process: &testkit.Process{Path: "unshare", Args: []string{"--net", "sh", "-c", "echo made; exec sleep 1h"}, LogFile: filepath.Join(dir, "sandbox")},
		ip:      fmt.Sprint("192.0.2.", 2+n%250),
	}
	err := s.Start()
	if err == nil {
		err = s.Until(context.Background(), func(context.Context) error {
			if s.Log() != "made\n" {
				return os.ErrNotExist
			}
			return nil
		})
	}
	if err == nil {
		err = ip(fmt.Sprintf("link add pod%d up master %s type veth peer name eth0 netns %d", n, bridge, s.PID()))
	}
	if err == nil {
		err = ip("link set lo up; addr add "+s.ip+"/24 dev eth0; link set eth0 up; route add default via "+gateway, s.enter()...)
	}
	return s, err
}

func (s *sandbox) enter() []string {
	return []string{"nsenter", "--net", "--target", strconv.Itoa(s.PID())}
}

// network plays DNS with a hosts file, and kube-proxy with a listener for each Service.
type network struct {
	*cluster
	hostsFile           string
	services, endpoints cache.Store

	mu    sync.Mutex
	hosts map[string]string
}

func startNetwork(c *cluster) *network {
	n := &network{
		cluster: c, hostsFile: testkit.WriteFile(c.t, c.dir, "hosts", "127.0.0.1 localhost\n"), hosts: map[string]string{"localhost": "127.0.0.1"},
		services: c.watch(c.core, "services", &corev1.Service{}), endpoints: c.watch(c.discovery, "endpointslices", &discoveryv1.EndpointSlice{}),
	}
	var running sync.WaitGroup
	c.t.Cleanup(running.Wait)
	running.Go(func() {
		for known := map[string]bool{}; retry.Sleep(c.t.Context(), tick); {
			for _, item := range n.services.List() {
				if s := item.(*corev1.Service); !known[s.Spec.ClusterIP] {
					known[s.Spec.ClusterIP] = true
					n.forward(fmt.Sprint(s.Spec.ClusterIP, ":", s.Spec.Ports[0].Port), s.Namespace, s.Name)
					n.name(s.Name+"."+s.Namespace+".svc", s.Spec.ClusterIP)
				}
			}
		}
	})
	return n
}

// name writes the file in place, since the pods have mounted it.
func (n *network) name(host, address string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.hosts[host] = address
	var text strings.Builder
	for _, host := range slices.Sorted(maps.Keys(n.hosts)) {
		fmt.Fprintln(&text, n.hosts[host], host)
	}
	if err := os.WriteFile(n.hostsFile, []byte(text.String()), 0o644); err != nil {
		n.t.Error(err)
	}
}

// forward passes the connections at an address on to a Service's ready pods, until the test ends.
func (n *network) forward(address, namespace, service string) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		n.t.Error(err)
		return
	}
	context.AfterFunc(n.t.Context(), func() { _ = listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go splice(client, n.backends(namespace, service))
		}
	}()
}

func splice(client net.Conn, backends []string) {
	defer client.Close()
	if len(backends) == 0 {
		return
	}
	server, err := net.Dial("tcp", backends[rand.N(len(backends))])
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(server, client)
		_ = server.Close()
	}()
	_, _ = io.Copy(client, server)
}

func (n *network) backends(namespace, service string) (addresses []string) {
	for _, item := range n.endpoints.List() {
		slice := item.(*discoveryv1.EndpointSlice)
		for _, e := range slice.Endpoints {
			if slice.Namespace == namespace && slice.Labels[discoveryv1.LabelServiceName] == service && *e.Conditions.Ready {
				addresses = append(addresses, fmt.Sprint(e.Addresses[0], ":", *slice.Ports[0].Port))
			}
		}
	}
	return addresses
}
