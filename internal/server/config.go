package server

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/rs/zerolog"
	"go.etcd.io/etcd/client/pkg/v3/transport"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/textfile"
	"github.com/kvregistry/kvregistry/registry"
)

// Config has a field for each flag of `kvregistry serve`.
type Config struct {
	Listen    string
	TokenFile string
	// ServiceAccounts is a file of rules, and KubernetesCredentials the directory that opens the API server.
	ServiceAccounts, KubernetesCredentials string
	Insecure, PlainHTTP                    bool
	// TLSClientCA, if given, makes every client present a certificate.
	TLSCert, TLSKey, TLSClientCA string
	// Pprof is the loopback address of Go's profiler, if it is wanted.
	Pprof string

	EtcdEndpoints              []string
	EtcdCA, EtcdCert, EtcdKey  string
	EtcdUser, EtcdPasswordFile string
	EtcdPassword               string
	EtcdQuotaBytes             int64

	Registry registry.Options
	API      api.Options
	Log      zerolog.Logger
}

func (c *Config) check() error {
	hasPassword := c.EtcdPassword != "" || c.EtcdPasswordFile != ""
	switch {
	case (c.TLSCert == "") != (c.TLSKey == ""):
		return errors.New("--tls-cert and --tls-key go together")
	case c.TLSClientCA != "" && c.TLSCert == "":
		return errors.New("--tls-client-ca needs --tls-cert and --tls-key")
	case c.PlainHTTP && c.TLSCert != "":
		return errors.New("--plain-http contradicts --tls-cert: leave one out")
	case (c.EtcdCert == "") != (c.EtcdKey == ""):
		return errors.New("--etcd-cert and --etcd-key go together")
	case (c.EtcdUser != "") != hasPassword:
		return errors.New("--etcd-user goes with --etcd-password-file or --etcd-password")
	case len(c.EtcdEndpoints) == 0 && c.EtcdCA+c.EtcdCert+c.EtcdUser != "":
		return errors.New("etcd's TLS and password flags need --etcd-endpoints, as the embedded etcd has no port")
	case len(c.EtcdEndpoints) == 0 && c.EtcdQuotaBytes != 0:
		return errors.New("--etcd-quota-bytes needs --etcd-endpoints: the embedded etcd has --quota-bytes")
	}
	return nil
}

// checkExposure refuses to serve other machines without tokens and TLS, unless the operator has said so.
func (c *Config) checkExposure(listen net.IP) error {
	if listen.IsLoopback() || c.Insecure {
		return nil
	}
	var missing []string
	if !c.hasTokens() {
		missing = append(missing, "--tokens FILE (see `kvregistry token`)")
	}
	if c.TLSCert == "" && !c.PlainHTTP {
		missing = append(missing, "--tls-cert and --tls-key (see `kvregistry cert`), or --plain-http where a proxy or the network encrypts")
	}
	if len(missing) == 0 {
		return nil
	}
	return fmt.Errorf("--listen is %s, which other machines can reach, and the registry hands out memory addresses: give %s. "+
		"On a network that you trust, --insecure needs neither tokens nor TLS", c.Listen, strings.Join(missing, ", and "))
}

// hosts are the DNS names that a server without tokens answers to. No web page
// can be served from the ones added here, as public DNS does not have them.
func (c *Config) hosts() []string {
	hosts := slices.Clone(c.API.Hosts)
	if host, _, _ := net.SplitHostPort(c.Listen); host != "" {
		hosts = append(hosts, host)
	}
	if c.Insecure {
		hosts = append(hosts, api.UndottedHosts, "*.svc", "*.local", "*.internal")
		if own, err := os.Hostname(); err == nil {
			hosts = append(hosts, own)
		}
	}
	return hosts
}

// etcd reads the flags of an external etcd. Without them, the result has no endpoints.
func (c *Config) etcd() (e registry.Etcd, err error) {
	e.Username, e.Password, e.QuotaBytes = c.EtcdUser, c.EtcdPassword, c.EtcdQuotaBytes
	secure := c.EtcdCA != "" || c.EtcdCert != ""
	for _, given := range c.EtcdEndpoints {
		endpoint := strings.TrimSpace(given)
		if secure && strings.HasPrefix(endpoint, "http://") {
			return e, fmt.Errorf("--etcd-endpoints has %s, which would ignore the TLS flags: use https://", endpoint)
		}
		if endpoint != "" {
			e.Endpoints = append(e.Endpoints, strings.TrimSuffix(endpoint, "/"))
		}
	}
	if len(e.Endpoints) == 0 && len(c.EtcdEndpoints) > 0 {
		return e, errors.New("--etcd-endpoints is blank: give addresses, or leave it out for the embedded etcd")
	}
	if c.EtcdPasswordFile != "" {
		password, err := os.ReadFile(c.EtcdPasswordFile)
		if err != nil {
			return e, fmt.Errorf("--etcd-password-file: %w", err)
		}
		e.Password = strings.TrimRight(string(textfile.ToUTF8(password)), "\r\n")
	}
	if secure {
		// This reads the certificate again for each connection.
		e.TLS, err = transport.TLSInfo{TrustedCAFile: c.EtcdCA, CertFile: c.EtcdCert, KeyFile: c.EtcdKey}.ClientConfig()
		if err != nil {
			return e, fmt.Errorf("reading etcd's TLS files: %w", err)
		}
	}
	return e, nil
}
