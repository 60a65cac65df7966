package server

import (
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
