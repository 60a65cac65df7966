//go:build compat

package compat

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

type object = map[string]any

// server is spoken to in plain JSON, since today's Go types would hide a field that they have lost.
type server struct {
	t          *testing.T
	url, token string
}

// call fails the test unless the reply has the given status.
func (s server) call(status int, method, path string, body any) []byte {
	s.t.Helper()
	var sent bytes.Buffer
	if body != nil {
		testkit.Check(s.t, json.NewEncoder(&sent).Encode(body))
	}
	req, err := http.NewRequestWithContext(s.t.Context(), method, s.url+path, &sent)
	testkit.Check(s.t, err)
	if s.token != "" {
		req.Header.Set("Authorization", "Bearer "+s.token)
	}
	resp, err := http.DefaultClient.Do(req)
	testkit.Check(s.t, err)
	defer resp.Body.Close()
	reply, err := io.ReadAll(resp.Body)
	testkit.Check(s.t, err)
	if resp.StatusCode != status {
		s.t.Fatalf("%s %s answered %s, want %d: %.300s", method, req.URL, resp.Status, status, reply)
	}
	return reply
}

// refuses checks the status and the error code of a request.
func (s server) refuses(status int, code, method, path string, body any) {
	s.t.Helper()
	if got := decode(s.t, s.call(status, method, path, body)).(object)["code"]; got != code {
		s.t.Errorf("%s %s was refused as %v, want %s", method, path, got, code)
	}
}

// decode keeps numbers as they were written.
func decode(t *testing.T, text []byte) (v any) {
	t.Helper()
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	testkit.Check(t, decoder.Decode(&v))
	return v
}

// boot is one registration.
type boot struct {
	namespace, name string
	body            object
}

// newBoot has one worker, and a lease that outlasts the test.
func newBoot(namespace, name, role string) boot {
	return boot{"/v1/namespaces/" + namespace, name, object{
		"boot_id": uuid.NewString(), "lease": uuid.NewString(), "ttl_seconds": 300, "seq": 7,
		"role": role, "connector": "nixl", "endpoint": "http://" + name + "." + namespace + ".example:8000",
		"model": object{"name": "org/model", "layers": 4, "kv_heads": 8}, "workers": []object{worker(role, 0)},
	}}
}

func worker(role string, tp int) object {
	return object{
		"rank": object{"tp": tp}, "host": "192.0.2.10", "ports": object{"side_channel": 5600 + tp}, "engine_id": "id-" + role,
		"kv_base_addrs": []string{"0x7f3a00000000", "0xffffffffffffffff"}, "block_lens": []int{4096, 8192}, "memory_epoch": 3,
	}
}

func (b boot) path() string      { return b.namespace + "/engines/" + b.name }
func (b boot) leasePath() string { return b.namespace + "/leases/" + b.body["lease"].(string) }

func (s server) register(b boot) boot {
	s.t.Helper()
	s.call(http.StatusOK, http.MethodPut, b.path(), b.body)
	return b
}
