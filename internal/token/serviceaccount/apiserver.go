package serviceaccount

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-json-experiment/json"
)

// PodCredentials is where the kubelet mounts a pod's own token and the cluster's CA.
const PodCredentials = "/var/run/secrets/kubernetes.io/serviceaccount"

const maxReplyBytes = 1 << 20

// errOutage marks a failure in which kubelets can get no tokens either, unlike a refusal of the registry's credentials.
var errOutage = errors.New("the Kubernetes API server is away")

// APIServer is the source of the cluster's public keys.
type APIServer struct {
	url, credentials string
}

// InCluster finds the API server by a pod's variables. The directory has the files ca.crt and token.
func InCluster(credentials string) (*APIServer, error) {
	host, port := os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")
	if host == "" || port == "" {
		return nil, errors.New("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT do not name an API server, as they do in a pod")
	}
	s := &APIServer{"https://" + net.JoinHostPort(host, port), credentials}
	_, _, err := s.readCredentials()
	return s, err
}

// readCredentials is called for each fetch, as the kubelet replaces both files.
func (s *APIServer) readCredentials() (roots *x509.CertPool, token string, err error) {
	ca, err := os.ReadFile(filepath.Join(s.credentials, "ca.crt"))
	if err != nil {
		return nil, "", err
	}
	roots = x509.NewCertPool()
	if !roots.AppendCertsFromPEM(ca) {
		return nil, "", fmt.Errorf("ca.crt in %s holds no PEM certificate", s.credentials)
	}
	secret, err := os.ReadFile(filepath.Join(s.credentials, "token"))
	return roots, strings.TrimSpace(string(secret)), err
}

// Keys returns the keys that sign the cluster's tokens. It can return them together with errOutage,
// since an API server that has lost its etcd still serves them, but issues no token.
func (s *APIServer) Keys(ctx context.Context) ([]jose.JSONWebKey, error) {
	roots, token, err := s.readCredentials()
	if err != nil {
		return nil, err
	}
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}}}
	defer client.CloseIdleConnections()
	body, err := get(ctx, client, s.url+"/openid/v1/jwks", token)
	if err != nil {
		return nil, err
	}
	var set jose.JSONWebKeySet
	if err := json.Unmarshal(body, &set); err != nil {
		return nil, fmt.Errorf("the keys from %s: %w", s.url, err)
	}
	if len(set.Keys) == 0 {
		return nil, fmt.Errorf("%s lists no keys", s.url)
	}
	if _, err := get(ctx, client, s.url+"/readyz", token); errors.Is(err, errOutage) {
		return set.Keys, err
	}
	return set.Keys, nil
}

func get(ctx context.Context, client *http.Client, url, token string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Authorization", "Bearer "+token)
	resp, err := client.Do(req)
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("%w: %w", errOutage, err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxReplyBytes))
	switch {
	case err != nil:
		return nil, fmt.Errorf("%w: %w", errOutage, err)
	case resp.StatusCode >= http.StatusInternalServerError, resp.StatusCode == http.StatusTooManyRequests:
		return nil, fmt.Errorf("%w: %s answered %s", errOutage, url, resp.Status)
	case resp.StatusCode != http.StatusOK:
		return nil, fmt.Errorf("%s answered %s: the registry's own token needs the ClusterRole system:service-account-issuer-discovery",
			url, resp.Status)
	}
	return body, nil
}
