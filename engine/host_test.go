package engine

import "testing"

func TestAMistypedSchemeIsRefusedAndAnotherProtocolIsNot(t *testing.T) {
	for scheme, valid := range map[string]bool{"http": true, "HTTPS": true, "grpc": true, "tcp": true, "htp": false, "htttps": false, "ttp": false} {
		if err := checkEndpoint(scheme + "://node:8000"); (err == nil) != valid {
			t.Errorf("%s: %v", scheme, err)
		}
	}
}
