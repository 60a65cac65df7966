package server

import (
	"net"
	"regexp"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

func TestEtcdsPasswordFileIsReadAsEditorsSaveIt(t *testing.T) {
	for _, saved := range []string{"pw", "pw\n", "\ufeffpw\r\n", "\xff\xfep\x00w\x00\r\x00\n\x00"} {
		config := Config{EtcdPasswordFile: testkit.WriteFile(t, t.TempDir(), "password", saved)}
		if got, err := config.etcd(); err != nil || got.Password != "pw" {
			t.Errorf("%q gave %q, %v", saved, got.Password, err)
		}
	}
}

func TestOtherMachinesAreServedOnlyWithTokensAndTLSOrByChoice(t *testing.T) {
	const both, tokens, tls = "give --tokens .*, and --tls-cert", `give --tokens [^,]*\. On`, "give --tls-cert .*kvregistry cert.*--plain-http"
	for _, c := range []struct {
		config  Config
		refusal string
	}{
		{Config{}, both},
		{Config{TLSCert: "c"}, tokens},
		{Config{PlainHTTP: true}, tokens},
		{Config{TokenFile: "t"}, tls},
		{Config{ServiceAccounts: "s"}, tls},
		{Config{TokenFile: "t", TLSCert: "c"}, ""},
		{Config{ServiceAccounts: "s", TLSCert: "c"}, ""},
		{Config{TokenFile: "t", PlainHTTP: true}, ""},
		{Config{Insecure: true}, ""},
	} {
		for _, ip := range []net.IP{nil, net.IPv4zero, net.IPv6unspecified, net.ParseIP("192.0.2.1")} {
			err := c.config.checkExposure(ip)
			if (err == nil) != (c.refusal == "") || err != nil && !regexp.MustCompile(c.refusal).MatchString(err.Error()) {
				t.Errorf("%+v on %v: got %v, want %q", c.config, ip, err, c.refusal)
			}
		}
		testkit.Check(t, c.config.checkExposure(net.IPv6loopback))
	}
}
