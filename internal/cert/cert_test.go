package cert_test

import (
	"crypto/tls"
	"crypto/x509"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/internal/cert"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

var nextYear = time.Now().AddDate(1, 0, 0)

func issue(t *testing.T, dir string, hosts ...string) *x509.Certificate {
	t.Helper()
	issued, err := cert.Issue(dir, hosts, nextYear)
	testkit.Check(t, err)
	return issued
}

func contents(t *testing.T, dir string) map[string]string {
	files := map[string]string{}
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		files[e.Name()] = testkit.ReadFile(t, filepath.Join(dir, e.Name()))
	}
	return files
}

// verify does what a client does with the files.
func verify(t *testing.T, dir, host string) error {
	pair, err := tls.LoadX509KeyPair(filepath.Join(dir, cert.ServerCert), filepath.Join(dir, cert.ServerKey))
	testkit.Check(t, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(contents(t, dir)[cert.CACert]))
	_, err = pair.Leaf.Verify(x509.VerifyOptions{Roots: roots, DNSName: host})
	return err
}

func TestACertificateIsGoodForItsHostsAndLoopback(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new", "tls")
	issue(t, dir, "Registry.Example.", "192.0.2.10 2001:db8::1 ", "a,*.pods.example")
	for host, good := range map[string]bool{
		"registry.example": true, "192.0.2.10": true, "2001:db8::1": true, "a": true, "p0.pods.example": true,
		"localhost": true, "127.0.0.1": true, "::1": true, "other.example": false, "192.0.2.11": false,
	} {
		if err := verify(t, dir, host); (err == nil) != good {
			t.Errorf("%s: %v", host, err)
		}
	}
	for name, mode := range map[string]os.FileMode{cert.CACert: 0o644, cert.ServerCert: 0o644, cert.CAKey: 0o600, cert.ServerKey: 0o600} {
		info, err := os.Stat(filepath.Join(dir, name))
		testkit.Check(t, err)
		if info.Mode().Perm() != mode {
			t.Errorf("%s has the mode %v", name, info.Mode())
		}
	}
}

func TestTheDefaultHostIsThisMachine(t *testing.T) {
	own, err := os.Hostname()
	testkit.Check(t, err)
	if hosts := cert.Hosts(issue(t, t.TempDir())); !slices.Contains(hosts, strings.ToLower(own)) {
		t.Errorf("%s is not among %v", own, hosts)
	}
}

func TestARenewalReplacesOnlyTheCertificateAndKeepsItsHosts(t *testing.T) {
	dir := t.TempDir()
	issue(t, dir, "a.example")
	before := contents(t, dir)
	issue(t, dir, "b.example")
	for name, text := range contents(t, dir) {
		if changed := text != before[name]; changed != (name == cert.ServerCert) {
			t.Errorf("%s changed: %v", name, changed)
		}
	}
	testkit.Check(t, verify(t, dir, "a.example"))
	testkit.Check(t, verify(t, dir, "b.example"))
}

func TestARefusalNamesTheCauseAndChangesNoFile(t *testing.T) {
	other := t.TempDir()
	issue(t, other, "other.example")
	foreign := contents(t, other)
	for _, c := range []struct {
		want, host string
		expires    time.Time
		// files replace those of a good directory. An empty one is deleted.
		files map[string]string
	}{
		{want: "no scheme or port", host: "https://registry.example"},
		{want: "no scheme or port", host: "registry.example:7600"},
		{want: `"0.0.0.0"`, host: "0.0.0.0"},
		{want: `"192.0.2.256"`, host: "192.0.2.256"},
		{want: "earlier --expires", expires: nextYear.AddDate(30, 0, 0)},
		{want: "only one of ca.crt and ca.key", files: map[string]string{cert.CAKey: ""}},
		{want: "reading ca.crt and ca.key", files: map[string]string{cert.CAKey: foreign[cert.CAKey]}},
		{want: "a CA that is not beside it", files: map[string]string{cert.CAKey: "", cert.CACert: ""}},
		{want: "a CA that is not beside it", files: map[string]string{cert.CAKey: foreign[cert.CAKey], cert.CACert: foreign[cert.CACert]}},
		{want: "not a CA's certificate", files: map[string]string{
			cert.CAKey: foreign[cert.ServerKey], cert.CACert: foreign[cert.ServerCert], cert.ServerKey: "", cert.ServerCert: "",
		}},
	} {
		dir := t.TempDir()
		issue(t, dir, "a.example")
		for name, text := range c.files {
			if path := testkit.WriteFile(t, dir, name, text); text == "" {
				testkit.Check(t, os.Remove(path))
			}
		}
		if c.expires.IsZero() {
			c.expires = nextYear
		}
		before := contents(t, dir)
		if _, err := cert.Issue(dir, []string{c.host}, c.expires); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
		if !maps.Equal(before, contents(t, dir)) {
			t.Errorf("the refusal %q changed a file", c.want)
		}
	}
}
