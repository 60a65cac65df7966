// Package cert keeps a directory with a private CA and one server certificate.
package cert

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/kvregistry/kvregistry/internal/atomicfile"
	"github.com/kvregistry/kvregistry/internal/textfile"
)

// The files have the names that they have in a Kubernetes Secret.
const (
	CACert     = "ca.crt"
	CAKey      = "ca.key"
	ServerCert = "tls.crt"
	ServerKey  = "tls.key"
)

const (
	caYears = 20
	// backdating allows for clients whose clocks are behind.
	backdating = time.Hour
)

// pair is a certificate with its key. Both are nil if neither file exists.
type pair struct {
	certificate *x509.Certificate
	key         crypto.Signer
}

// Issue writes a server certificate for the hosts, loopback and all that the last one named. It makes the CA and
// the server's key only if the directory has none, and replaces no file but a certificate that this CA has issued.
func Issue(dir string, hosts []string, expires time.Time) (*x509.Certificate, error) {
	hosts, err := parseHosts(hosts)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	unlock, err := atomicfile.LockDir(dir)
	if err != nil {
		return nil, err
	}
	defer unlock()
	ca, err := read(dir, CACert, CAKey)
	if err != nil {
		return nil, err
	}
	server, err := read(dir, ServerCert, ServerKey)
	if err != nil {
		return nil, err
	}
	switch {
	case server.certificate != nil && (ca.certificate == nil || server.certificate.CheckSignatureFrom(ca.certificate) != nil):
		return nil, fmt.Errorf("%s comes from a CA that is not beside it: give another --dir", filepath.Join(dir, ServerCert))
	case server.certificate != nil:
		hosts = append(hosts, Hosts(server.certificate)...)
	case len(hosts) == 0:
		own, _ := os.Hostname()
		hosts, err = parseHosts([]string{own})
		if err != nil {
			return nil, fmt.Errorf("give the registry's names, as this machine's will not do: %w", err)
		}
	}

	if ca.certificate == nil {
		// The name differs between CAs, so that a client can trust an old one and a new one together.
		ca, err = ca.write(dir, CACert, CAKey, ca, &x509.Certificate{
			Subject: pkix.Name{CommonName: "kvregistry CA " + rand.Text()[:8]}, NotAfter: time.Now().AddDate(caYears, 0, 0),
			IsCA: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
		})
		if err != nil {
			return nil, err
		}
	}
	if !ca.certificate.IsCA {
		return nil, fmt.Errorf("%s is not a CA's certificate", filepath.Join(dir, CACert))
	}
	if end := ca.certificate.NotAfter; end.Before(expires) {
		return nil, fmt.Errorf("the CA in %s ends on %s: give an earlier --expires, or another --dir for a new CA", dir,
			end.Format(time.DateOnly))
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "kvregistry"}, NotAfter: expires,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	setHosts(template, append(hosts, "localhost", "127.0.0.1", "::1"))
	server, err = server.write(dir, ServerCert, ServerKey, ca, template)
	return server.certificate, err
}

func read(dir, certName, keyName string) (pair, error) {
	certPEM, certErr := os.ReadFile(filepath.Join(dir, certName))
	keyPEM, keyErr := os.ReadFile(filepath.Join(dir, keyName))
	noCert, noKey := errors.Is(certErr, fs.ErrNotExist), errors.Is(keyErr, fs.ErrNotExist)
	switch {
	case noCert && noKey:
		return pair{}, nil
	case noCert || noKey:
		return pair{}, fmt.Errorf("%s has only one of %s and %s: put the other back, or give another --dir", dir, certName, keyName)
	case certErr != nil || keyErr != nil:
		return pair{}, errors.Join(certErr, keyErr)
	}
	parsed, err := tls.X509KeyPair(textfile.ToUTF8(certPEM), textfile.ToUTF8(keyPEM))
	if err != nil {
		return pair{}, fmt.Errorf("reading %s and %s in %s: %w", certName, keyName, dir, err)
	}
	return pair{parsed.Leaf, parsed.PrivateKey.(crypto.Signer)}, nil
}

// write signs the template for p's key, which it makes if p has none. Without an issuer the certificate signs itself.
func (p pair) write(dir, certName, keyName string, issuer pair, template *x509.Certificate) (_ pair, err error) {
	if p.key == nil {
		p.key, err = writeKey(filepath.Join(dir, keyName))
		if err != nil {
			return pair{}, err
		}
	}
	if issuer.certificate == nil {
		issuer = pair{template, p.key}
	}
	template.NotBefore, template.BasicConstraintsValid = time.Now().Add(-backdating), true
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.certificate, p.key.Public(), issuer.key)
	if err != nil {
		return pair{}, err
	}
	p.certificate, err = x509.ParseCertificate(der)
	if err != nil {
		return pair{}, err
	}
	return p, atomicfile.Write(filepath.Join(dir, certName), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o644)
}

func writeKey(path string) (crypto.Signer, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return key, atomicfile.Write(path, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), 0o600)
}
