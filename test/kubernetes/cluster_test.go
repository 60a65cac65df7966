//go:build kubernetes

package kubernetes

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/keyutil"

	"github.com/kvregistry/kvregistry/internal/cert"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

const (
	apiPort = "6443"
	// podTimeout allows for a pod's start on a loaded machine.
	podTimeout = 3 * time.Minute

	// restricted holds every namespace to that level of Pod Security.
	restricted = `---
{apiVersion: apiserver.config.k8s.io/v1, kind: AdmissionConfiguration, plugins: [{name: PodSecurity, configuration:
  {apiVersion: pod-security.admission.config.k8s.io/v1, kind: PodSecurityConfiguration, defaults: {enforce: restricted}}}]}`
	kubeconfig = `{apiVersion: v1, kind: Config, current-context: test, contexts: [{name: test, context: {cluster: test, user: test}}],
  clusters: [{name: test, cluster: {server: "https://%s:%s", certificate-authority: %q}}], users: [{name: test, user: {token: %s}}]}`
	controllers = "deployment,replicaset,statefulset,serviceaccount,disruption,endpointslice,garbagecollector,root-ca-cert-publisher"
)

func TestMain(m *testing.M) {
	testkit.LoopbackOnly()
	if err := makeBridge(); err != nil {
		log.Fatal(err)
	}
	os.Exit(m.Run())
}

// cluster is a control plane, and the stand-ins for all that runs on nodes. Tests have one at a time.
type cluster struct {
	t *testing.T
	// dir is the shell's, and has a link to deploy.
	dir       string
	apiServer *testkit.Child
	core      *rest.RESTClient
	discovery *rest.RESTClient
	kubelet   *kubelet
	network   *network
}

func newCluster(t *testing.T) *cluster {
	c := &cluster{t: t, dir: t.TempDir()}
	testkit.Check(t, os.Symlink(inRepository(t, "deploy"), filepath.Join(c.dir, "deploy")))
	c.startControlPlane()
	c.network = startNetwork(c)
	c.kubelet = startKubelet(c)
	return c
}

func inRepository(t *testing.T, path string) string {
	full, err := filepath.Abs("../../" + path)
	if err == nil {
		full, err = filepath.EvalSymlinks(full)
	}
	testkit.Check(t, err)
	return full
}

func (c *cluster) startControlPlane() {
	t, pki, token := c.t, filepath.Join(c.dir, "pki"), rand.Text()
	_, err := cert.Issue(pki, []string{gateway}, time.Now().Add(24*time.Hour))
	testkit.Check(t, err)
	signer, err := rsa.GenerateKey(rand.Reader, 2048)
	testkit.Check(t, err)
	pem, err := keyutil.MarshalPrivateKeyToPEM(signer)
	testkit.Check(t, err)
	ca, key := filepath.Join(pki, cert.CACert), testkit.WriteFile(t, pki, "accounts.key", string(pem))
	config := testkit.WriteFile(t, c.dir, "kubeconfig", fmt.Sprintf(kubeconfig, gateway, apiPort, ca, token))
	c.apiServer = testkit.Run(t, nil, "kube-apiserver", "--etcd-servers", c.startEtcd("127.0.0.1"),
		"--bind-address", gateway, "--advertise-address", gateway, "--secure-port", apiPort, "--endpoint-reconciler-type", "none",
		"--tls-cert-file", filepath.Join(pki, cert.ServerCert), "--tls-private-key-file", filepath.Join(pki, cert.ServerKey),
		"--token-auth-file", testkit.WriteFile(t, c.dir, "users.csv", token+",test,1,system:masters"), "--authorization-mode", "RBAC",
		"--service-account-key-file", key, "--service-account-signing-key-file", key, "--service-account-issuer", "https://kubernetes.default.svc",
		"--service-cluster-ip-range", serviceRange, "--admission-control-config-file", testkit.WriteFile(t, c.dir, "admission.yaml", restricted))
	c.core, c.discovery = c.client(config, "/api", corev1.SchemeGroupVersion), c.client(config, "/apis", discoveryv1.SchemeGroupVersion)
	c.awaitAPIServer()
	testkit.Run(t, nil, "kube-controller-manager", "--kubeconfig", config, "--leader-elect=false", "--secure-port", "0",
		"--root-ca-file", ca, "--controllers", controllers)
}

// startEtcd returns its URL.
func (c *cluster) startEtcd(host string) string {
	etcd, err := testkit.EtcdBinary()
	testkit.Check(c.t, err)
	url := fmt.Sprintf("http://%s:%d", host, testkit.FreePort(c.t))
	testkit.Run(c.t, nil, etcd, "--data-dir", c.t.TempDir(), "--unsafe-no-fsync",
		"--listen-client-urls", url, "--advertise-client-urls", url, "--listen-peer-urls", "http://"+testkit.FreeAddress(c.t))
	return url
}

func (c *cluster) awaitAPIServer() {
	c.t.Helper()
	c.eventually("the API server is ready", func() bool {
		testkit.Check(c.t, c.apiServer.Crashed())
		return c.core.Get().AbsPath("/readyz").Do(c.t.Context()).Error() == nil
	})
}

func (c *cluster) client(kubeconfig, path string, group schema.GroupVersion) *rest.RESTClient {
	scheme, types := runtime.NewScheme(), runtime.NewSchemeBuilder(corev1.AddToScheme, discoveryv1.AddToScheme, authenticationv1.AddToScheme)
	testkit.Check(c.t, types.AddToScheme(scheme))
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	testkit.Check(c.t, err)
	config.APIPath, config.GroupVersion, config.QPS = path, &group, -1
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	client, err := rest.RESTClientFor(config)
	testkit.Check(c.t, err)
	return client
}

// watch keeps a copy of one resource of all namespaces, by NAMESPACE/NAME.
func (c *cluster) watch(client *rest.RESTClient, resource string, kind runtime.Object) cache.Store {
	informer := cache.NewSharedInformer(cache.NewListWatchFromClient(client, resource, "", fields.Everything()), kind, 0)
	go informer.RunWithContext(c.t.Context())
	return informer.GetStore()
}

func (c *cluster) eventually(what string, condition func() bool) {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.Context(), podTimeout)
	defer cancel()
	for !condition() {
		if !retry.Sleep(ctx, tick) {
			c.t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// try runs a script as the cluster's administrator.
func (c *cluster) try(script string) (output string, err error) {
	ctx, cancel := context.WithTimeout(c.t.Context(), podTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, "bash", "-euo", "pipefail", "-c", script)
	cmd.Dir, cmd.WaitDelay, cmd.Env = c.dir, time.Second, []string{
		"PATH=" + filepath.Dir(registrytest.Binary(c.t)) + ":" + os.Getenv("PATH"), "HOME=" + c.dir, "KUBECONFIG=" + filepath.Join(c.dir, "kubeconfig"),
	}
	for variable, name := range imageVariables {
		cmd.Env = append(cmd.Env, variable+"="+name)
	}
	out, err := cmd.CombinedOutput()
	return strings.TrimSpace(string(out)), err
}

func (c *cluster) sh(script string) string {
	c.t.Helper()
	output, err := c.try(script)
	if err != nil {
		c.t.Fatalf("%s: %v\n%s", script, err, output)
	}
	return output
}

// refuses requires that the script fails, and says why.
func (c *cluster) refuses(script, why string) {
	c.t.Helper()
	if output, err := c.try(script); err == nil || !strings.Contains(output, why) {
		c.t.Errorf("%s: got %v and %q, want a failure with %q", script, err, output, why)
	}
}

// manual returns the first example of docs/kubernetes.md that has the text.
func (c *cluster) manual(text string) string {
	c.t.Helper()
	page := testkit.ReadFile(c.t, inRepository(c.t, "docs/kubernetes.md"))
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)\n```").FindAllStringSubmatch(page, -1) {
		if strings.Contains(block[1], text) {
			return block[1]
		}
	}
	c.t.Fatalf("the manual has no example with %q", text)
	return ""
}
