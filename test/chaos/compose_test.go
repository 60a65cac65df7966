package chaos

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

type composeService struct {
	Entrypoint, Command, Volumes, Ports []string
	Healthcheck                         struct{ Test []string }
}

// compose stands in for Docker: it maps each service's ports to loopback, and its volumes to directories.
type compose struct {
	*rig
	dir      string
	services map[string]composeService
	ports    map[string]string
}

var containerAddress = regexp.MustCompile(`([\w.-]+):(\d{4})\b`)

func (c *compose) address(service, port string) string {
	key := service + ":" + port
	if _, known := c.services[service]; !known {
		c.t.Fatalf("%s names no service", key)
	}
	if c.ports[key] == "" {
		c.ports[key] = testkit.FreeAddress(c.t)
	}
	return c.ports[key]
}

func (c *compose) translate(service string, words []string) []string {
	var out []string
	for _, word := range words {
		word = containerAddress.ReplaceAllStringFunc(word, func(address string) string {
			host, port, _ := strings.Cut(address, ":")
			if host == "0.0.0.0" || host == "127.0.0.1" {
				host = service
			}
			return c.address(host, port)
		})
		for _, volume := range c.services[service].Volumes {
			parts := strings.Split(volume, ":")
			dir := filepath.Join(c.dir, parts[0])
			c.must(os.MkdirAll(dir, 0o700))
			word = strings.ReplaceAll(word, parts[1], dir)
		}
		out = append(out, word)
	}
	return out
}

// commandLine returns what the service runs. Without an entrypoint it has the Dockerfile's.
func (c *compose) commandLine(service string) (path string, args []string) {
	s := c.services[service]
	if s.Entrypoint == nil {
		s.Entrypoint = []string{"kvregistry"}
	}
	etcd, err := testkit.EtcdBinary()
	c.must(err)
	words := c.translate(service, slices.Concat(s.Entrypoint, s.Command))
	return map[string]string{"etcd": etcd, "kvregistry": registrytest.Binary(c.t)}[words[0]], words[1:]
}

func (c *compose) up(services ...string) map[string]*testkit.Process {
	running := map[string]*testkit.Process{}
	for _, service := range services {
		p := &testkit.Process{LogFile: filepath.Join(c.dir, service+".log")}
		p.Path, p.Args = c.commandLine(service)
		c.must(p.Start())
		c.t.Cleanup(p.Kill)
		running[service] = p
	}
	for service, p := range running {
		check := c.translate(service, c.services[service].Healthcheck.Test)
		c.must(p.Until(c.ctx, func(ctx context.Context) error { return checkHealth(ctx, check[1:]) }))
	}
	return running
}

// checkHealth runs the command if its program is installed. If not, it asks the
// same address, so that the test needs nothing but Go.
func checkHealth(ctx context.Context, command []string) error {
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Env = []string{}
	out, err := cmd.CombinedOutput()
	if errors.Is(err, exec.ErrNotFound) {
		url := regexp.MustCompile(`https?://\S+`).FindString(strings.Join(command, " "))
		url += map[string]string{"etcdctl": "/health"}[command[0]]
		unchecked := &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}
		resp, err := (&http.Client{Transport: unchecked, Timeout: time.Second}).Get(url)
		if err == nil && resp.Body.Close() == nil && resp.StatusCode != http.StatusOK {
			err = fmt.Errorf("%s answered %s", url, resp.Status)
		}
		return err
	}
	if err != nil {
		return fmt.Errorf("%v: %w: %s", command, err, out)
	}
	return nil
}

func TestComposeFilesCommandLinesMakeAWorkingCluster(t *testing.T) {
	t.Parallel()
	c := &compose{rig: &rig{t: t}, dir: t.TempDir(), ports: map[string]string{}}
	var file struct{ Services map[string]composeService }
	c.must(yaml.Unmarshal([]byte(testkit.ReadFile(t, "../../docker-compose.yml")), &file))
	c.services = file.Services

	path, args := c.commandLine("cert")
	c.must(exec.Command(path, args...).Run())
	path, args = c.commandLine("token")
	token, err := exec.Command(path, append(args, "--name", "ops", "--role", "admin", "--namespace", "*")...).Output()
	c.must(err)
	var cancel context.CancelFunc
	c.ctx, cancel = context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	members, replicas := c.up("etcd-0", "etcd-1", "etcd-2"), c.up("registry-0", "registry-1")

	var urls []string
	for _, service := range []string{"registry-0", "registry-1"} {
		published := strings.Split(c.services[service].Ports[0], ":")
		urls = append(urls, "https://"+c.address(service, published[len(published)-1]))
	}
	options := client.Options{Servers: urls, CACert: c.translate("registry-0", []string{"/etc/kvregistry/tls/ca.crt"})[0]}
	_, _, err = enginetest.Connect(t, options).List(c.ctx, client.ListQuery{})
	c.expectCode(err, engine.CodeUnauthenticated)
	options.Token = string(token)
	admin := enginetest.Connect(t, options)
	boot := newBoot(2, longTTL)
	c.publish(admin, "p", boot)
	eventually(t, "the status shows three members and two replicas", func() bool {
		status := c.status(admin)
		return status.Etcd.Members == 3 && status.Replicas == 2
	})

	members["etcd-0"].Kill()
	replicas["registry-0"].Kill()
	c.expect(admin, "p", boot)
	c.publish(admin, "q", newBoot(1, longTTL))
}
