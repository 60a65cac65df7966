package agent_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/plan"
)

const (
	front, front6, fabric = "192.0.2.10", "2001:db8::10", "198.51.100.10"
	insideVariable        = "IN_THE_TESTS_NETWORK"
)

func ip(t *testing.T, lines ...string) {
	t.Helper()
	for _, line := range lines {
		if out, err := exec.Command("ip", strings.Fields(line)...).CombinedOutput(); err != nil {
			t.Fatalf("ip %s: %v: %s", line, err, out)
		}
	}
}

// onTwoNetworks runs the test again in a network namespace of its own, with a front network, a fabric and no route out.
// It returns a fleet whose registry is on the front network there, and nil outside.
func onTwoNetworks(t *testing.T) *enginetest.Fleet {
	t.Parallel()
	if os.Getenv(insideVariable) == "" {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run", "^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), insideVariable+"=1", "KVREGISTRY_TEST_BINARY="+registrytest.Binary(t),
			"PATH="+os.Getenv("PATH")+":/sbin")
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
		if os.Getuid() != 0 {
			cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
			cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
		}
		if out, err := cmd.CombinedOutput(); errors.Is(err, os.ErrPermission) || errors.Is(err, syscall.ENOSPC) {
			t.Skipf("this system allows no network namespace: %v", err)
		} else if err != nil {
			t.Errorf("%v:\n%s", err, out)
		}
		return nil
	}
	ip(t, "link set lo up")
	for name, address := range map[string]string{"front": front, "fabric": fabric} {
		ip(t, fmt.Sprintf("link add %s type veth peer name %[1]s-switch", name), "addr add "+address+"/24 dev "+name,
			"link set "+name+" up", "link set "+name+"-switch up")
	}
	ip(t, "addr add "+front6+"/64 dev front nodad")
	return enginetest.NewFleet(t, registrytest.Start(t, registrytest.Options{Listen: front + ":0", Insecure: true}).URL)
}

// startOn starts a stand-in for SGLang that listens on host, and its agent.
func startOn(t *testing.T, fleet *enginetest.Fleet, name, host, variable string, flags ...string) {
	o := enginetest.NewOptions(t, engine.Prefill, engine.SGLang)
	o.Recorded, o.Host, o.RankHost = recorded{}, host, fabric
	e := enginetest.Start(t, o)
	command := sglangCommand(t, e, "--host", host)
	fleet.Agent(name, flags, slices.Insert(command, 1, "SGLANG_HOST_IP="+variable))
}

func TestRoutersGetTheFrontNetworkAndPeersTheFabric(t *testing.T) {
	fleet := onTwoNetworks(t)
	if fleet == nil {
		return
	}
	ip(t, "route add default dev fabric")
	for i, c := range []struct{ host, variable, flags, want string }{
		{"0.0.0.0", fabric, "", front}, {"0.0.0.0", fabric, "--interface fabric", fabric},
		{"0.0.0.0", fabric, "--interface 198.51.100.0/24", fabric}, {fabric, fabric, "", fabric},
		{"::", fabric, "", front6}, {"0.0.0.0", front6, "", front},
	} {
		name := fmt.Sprint("p", i)
		startOn(t, fleet, name, c.host, c.variable, append(strings.Fields(c.flags), "--node", "GPU-a")...)
		s := fleet.Await(name, engine.Ready)
		at, _ := s.EndpointAddress()
		if at.Host != c.want || s.Bootstrap.Host != c.want || s.Replicas[0].Host != fabric || len(s.Warnings) > 0 ||
			fmt.Sprint(s.Nodes[0].Hosts()) != fmt.Sprint([]string{"gpu-a", front, fabric, front6}) {
			t.Errorf("%+v: got %+v", c, s)
		}
	}
	command := vllmCommand(t, "VLLM_HOST_IP="+fabric, 8000, nixlConfig(engine.Prefill))
	fleet.Agent("nixl", []string{"--dry-run"}, command).Await("http://" + front + ":8000(?s).*VLLM_NIXL_SIDE_CHANNEL_HOST=" + fabric)
}

func TestWithoutARouteToTheRegistryTheEndpointIsOfTheListenersFamily(t *testing.T) {
	if onTwoNetworks(t) == nil {
		return
	}
	fleet := enginetest.NewFleet(t, "http://"+testkit.FreeAddress(t))
	ip(t, "route add default dev front")
	const sglang, vllm = " sglang serve m --disaggregation-mode decode --host ", " vllm serve m --kv-transfer-config.kv_role kv_both " +
		"--kv-transfer-config.kv_connector NixlConnector --host "
	expect := func(line, want string) {
		t.Helper()
		agent, _ := flagless(fleet, 0, []string{"--dry-run"}, stockCommand(t, line))
		if got := agent.Await(`endpoint +http://(\S+):\d+ `); got != want {
			t.Errorf("%s: got %s, want %s", line, got, want)
		}
	}
	expect("SGLANG_HOST_IP="+fabric+sglang+"0.0.0.0", fabric)
	expect("SGLANG_HOST_IP="+front6+sglang+"0.0.0.0", front)
	expect("SGLANG_HOST_IP="+fabric+sglang+"::", "["+front6+"]")
	expect("VLLM_HOST_IP="+vllm+"::", "["+front6+"]")
	ip(t, "addr del "+front6+"/64 dev front")
	expect("VLLM_HOST_IP="+vllm+"::", front)
}

func TestAnEngineWhoseFabricLinkIsDownIsUnready(t *testing.T) {
	fleet := onTwoNetworks(t)
	if fleet == nil {
		return
	}
	startOn(t, fleet, "p0", "0.0.0.0", fabric)
	d := enginetest.Start(t, enginetest.Options{Role: engine.Decode, Host: "0.0.0.0", Port: testkit.FreePort(t), Recorded: recorded{}})
	fleet.Agent("d0", nil, vllmCommand(t, "VLLM_HOST_IP="+fabric, d.Port, nixlConfig(d.Role)))
	for _, end := range []string{"fabric", "fabric-switch"} {
		for _, name := range []string{"p0", "d0"} {
			fleet.Await(name, engine.Ready)
		}
		ip(t, "link set "+end+" down")
		for _, name := range []string{"p0", "d0"} {
			if s := fleet.Await(name, engine.Unready); !strings.HasPrefix(s.Reason, "the fabric interface fabric of ") {
				t.Errorf("%s has the reason %q", name, s.Reason)
			}
		}
		ip(t, "link set "+end+" up")
	}
}

func TestAnAddressThatTheRanksPickThemselvesIsMendedOrNamed(t *testing.T) {
	fleet := onTwoNetworks(t)
	if fleet == nil {
		return
	}
	routeless := stockCommand(t, "sglang serve m --disaggregation-mode prefill --host "+front)
	fleet.Agent("routeless", nil, routeless).Await("SGLANG_HOST_IP=" + front + "\n")
	ip(t, "route add default dev fabric")
	startOn(t, fleet, "other", front, "")
	fleet.Await("other", engine.Ready, warnsOf("picks "+fabric+" on fabric for its ranks.*set SGLANG_HOST_IP"))
	startOn(t, fleet, "loopback", front, "127.0.0.1")
	fleet.Await("loopback", engine.Ready, warnsOf("SGLANG_HOST_IP is 127.0.0.1"))
}

func TestAnEngineOnLoopbackIsNamedOnceItHasAPeerElsewhere(t *testing.T) {
	fleet, _ := newFleet(t)
	fleet.Agent("p", nil, sglangCommand(t, startSGLang(t, engine.Prefill, recorded{})))
	fleet.Agent("d", []string{"--node", "a-container"}, sglangCommand(t, startSGLang(t, engine.Decode, recorded{})))
	expectVerdict(t, fleet, plan.Pairs, "")
	if found := findings(t, fleet, "loopback_address"); found != "" {
		t.Errorf("on one machine: %s", found)
	}
	// Nothing dials this engine.
	elsewhere := engine.Registration{Spec: fleet.Await("d", engine.Ready).Spec, Node: &engine.Node{Name: "b", Addresses: []string{front}}}
	elsewhere.Endpoint = "http://" + front + ":30000"
	r, err := fleet.Register(t.Context(), "d", elsewhere)
	testkit.Check(t, err)
	defer r.Abandon()
	const text = "p is at 127.0.0.1, which d on another machine cannot dial"
	expectVerdict(t, fleet, plan.Doubtful, text)
	awaitFinding(t, fleet, "loopback_address", text)
}
