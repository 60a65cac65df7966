//go:build kubernetes

package kubernetes

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// container is a process under bubblewrap, as PID 1 and the pod's user, which can write only to its volumes and perhaps /tmp.
type container struct {
	corev1.Container
	pod     *pod
	process *testkit.Process
	ready   atomic.Bool
	starts  atomic.Int32
}

func newContainer(p *pod, spec corev1.Container) *container {
	log := filepath.Join(p.kubelet.logs, fmt.Sprintf("%s.%s.%.8s.%s.log", p.Namespace, p.Name, p.UID, spec.Name))
	return &container{Container: spec, pod: p, process: &testkit.Process{LogFile: log}}
}

// run starts the container again and again, until it is to stop.
func (c *container) run(ctx context.Context, stopping func() bool) {
	defer c.process.Kill()
	for !stopping() && ctx.Err() == nil {
		if c.start() == nil {
			c.stop(ctx, c.supervise(ctx, stopping))
		}
		if !stopping() {
			retry.Sleep(ctx, time.Second)
		}
	}
}

func (c *container) start() error {
	env, err := c.pod.environment(&c.Container)
	if err != nil {
		return err
	}
	image, p := c.pod.kubelet.images[c.Image], c.pod
	words := append(p.sandbox.enter(), "bwrap", "--die-with-parent", "--unshare-user", "--unshare-pid", "--as-pid-1", "--unshare-uts",
		"--uid", fmt.Sprint(*p.Spec.SecurityContext.RunAsUser), "--hostname", p.Name, "--clearenv", "--chdir", "/",
		"--proc", "/proc", "--dev", "/dev", "--ro-bind", p.kubelet.network.hostsFile, "/etc/hosts")
	if readOnly := c.SecurityContext.ReadOnlyRootFilesystem; readOnly == nil || !*readOnly {
		words = append(words, "--tmpfs", "/tmp")
	}
	for _, dir := range append([]string{"/usr", "/lib", "/lib64", "/sys", "/etc/ssl"}, image.needs...) {
		words = append(words, "--ro-bind-try", dir, dir)
	}
	for name, path := range image.programs {
		words = append(words, "--ro-bind", path, filepath.Join(imageDir, name))
	}
	for _, m := range c.VolumeMounts {
		words = append(words, map[bool]string{true: "--ro-bind", false: "--bind"}[m.ReadOnly], p.volumeDir(m.Name), m.MountPath)
	}
	for name, value := range env {
		words = append(words, "--setenv", name, value)
	}
	words = append(words, "--remount-ro", "/", "--")
	if len(c.Command) == 0 {
		words = append(words, image.entrypoint...)
	}
	for _, word := range slices.Concat(c.Command, c.Args) {
		words = append(words, expand(word, env))
	}
	c.process.Path, c.process.Args = words[0], words[1:]
	c.starts.Add(1)
	return c.process.Start()
}

// supervise probes the container until it ends or must end, and returns its grace period.
func (c *container) supervise(ctx context.Context, stopping func() bool) (seconds int64) {
	defer c.ready.Store(false)
	startup, readiness, liveness := &prober{Probe: c.StartupProbe}, &prober{Probe: c.ReadinessProbe}, &prober{Probe: c.LivenessProbe}
	for started := false; c.process.Running() && !stopping() && retry.Sleep(ctx, tick); {
		if !started {
			started = startup.passes(c)
		} else {
			c.ready.Store(readiness.passes(c))
			liveness.passes(c)
		}
		for _, p := range []*prober{startup, liveness} {
			if p.hasFailed() {
				return *cmp.Or(p.TerminationGracePeriodSeconds, c.pod.Spec.TerminationGracePeriodSeconds)
			}
		}
	}
	return *c.pod.Spec.TerminationGracePeriodSeconds
}

func (c *container) stop(ctx context.Context, graceSeconds int64) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(graceSeconds)*time.Second)
	defer cancel()
	if c.Lifecycle != nil && c.process.Running() {
		retry.Sleep(ctx, time.Duration(c.Lifecycle.PreStop.Sleep.Seconds)*time.Second)
	}
	if c.process.Running() {
		signal(childOf(c.process.PID()), syscall.SIGTERM)
	}
	for c.process.Running() && ctx.Err() == nil {
		time.Sleep(tick)
	}
	c.process.Kill()
}

// childOf returns 0 for a process without one.
func childOf(pid int) (child int) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range threads {
		text, _ := os.ReadFile(list)
		for word := range strings.FieldsSeq(string(text)) {
			child, _ = strconv.Atoi(word)
		}
	}
	return child
}

func signal(pid int, s syscall.Signal) {
	if pid > 0 {
		_ = syscall.Kill(pid, s)
	}
}

type prober struct {
	*corev1.Probe
	due      time.Time
	passed   bool
	failures int32
}

// probeClient checks no certificate, as the kubelet does not.
var probeClient = &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}}

func (p *prober) hasFailed() bool { return p.Probe != nil && p.failures >= p.FailureThreshold }

// passes probes if that is due.
func (p *prober) passes(c *container) bool {
	if p.Probe == nil {
		return true
	}
	if time.Now().After(p.due) {
		p.due = time.Now().Add(time.Duration(p.PeriodSeconds) * time.Second)
		p.failures++
		if p.try(c) {
			p.passed, p.failures = true, 0
		}
	}
	return p.passed && !p.hasFailed()
}

func (p *prober) try(c *container) bool {
	timeout := time.Duration(p.TimeoutSeconds) * time.Second
	if p.TCPSocket != nil {
		conn, err := net.DialTimeout("tcp", c.address(p.TCPSocket.Port), timeout)
		return err == nil && conn.Close() == nil
	}
	client := *probeClient
	client.Timeout = timeout
	resp, err := client.Get(strings.ToLower(string(p.HTTPGet.Scheme)) + "://" + c.address(p.HTTPGet.Port) + p.HTTPGet.Path)
	return err == nil && resp.Body.Close() == nil && resp.StatusCode < http.StatusBadRequest
}

func (c *container) address(port intstr.IntOrString) string {
	for _, named := range c.Ports {
		if named.Name == port.StrVal {
			port.IntVal = named.ContainerPort
		}
	}
	return fmt.Sprint(c.pod.Status.PodIP, ":", port.IntVal)
}
