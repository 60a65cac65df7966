package chaos

import (
	"crypto/rand"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

const etcdPassword = "only-for-this-test"

// newTLSRig returns an etcd that speaks TLS, and the flags by which a replica trusts it.
func newTLSRig(t *testing.T, ca *registrytest.Authority, flags ...string) (*rig, []string) {
	t.Helper()
	cert, key := ca.Issue("etcd")
	config, err := transport.TLSInfo{TrustedCAFile: ca.File, CertFile: cert, KeyFile: key}.ClientConfig()
	testkit.Check(t, err)
	flags = append(flags, "--cert-file", cert, "--key-file", key)
	return newRig(t, testcluster.Options{Members: 1, TLS: config, Flags: flags}), []string{"--etcd-ca", ca.File}
}

// expectWorking takes a replica through a listing, a watch, writes, a renewal, a read and its status.
func (r *rig) expectWorking(replica *testcluster.Replica) {
	r.t.Helper()
	c, boot := r.connect(replica.URL), newBoot(2, longTTL)
	r.publish(c, "probe", boot)
	eventually(r.t, "a renewal succeeds", func() bool { _, err := c.Renew(r.ctx, boot.Lease); return err == nil })
	r.expect(c, "probe", boot)
	eventually(r.t, "the release succeeds", func() bool { return c.Release(r.ctx, boot.Lease, engine.ReasonStopped) == nil })
	eventually(r.t, "the status has a quorum and no error", func() bool {
		etcd := r.status(c).Etcd
		if etcd.Error != "" {
			r.t.Logf("the status reports: %s", etcd.Error)
		}
		return etcd.Quorum && etcd.Error == ""
	})
}

// expectShutOut starts a replica that must never get ready, and must log why.
func (r *rig) expectShutOut(cause string, flags ...string) {
	r.t.Helper()
	replica, _ := r.idleReplica(flags...)
	r.must(replica.Start())
	r.awaitLog(replica, cause)
	if replica.Probe(r.ctx, "/readyz") == nil {
		r.t.Errorf("a replica with %v is ready", flags)
	}
	replica.Kill()
}

func TestEtcdOverTLS(t *testing.T) {
	r, trust := newTLSRig(t, registrytest.NewAuthority(t))
	replica, _ := r.replica(trust...)
	r.expectWorking(replica)
	r.expectShutOut("certificate signed by unknown authority", "--etcd-ca", registrytest.NewAuthority(t).File)
}

func TestEtcdOverMutualTLS(t *testing.T) {
	ca := registrytest.NewAuthority(t)
	r, trust := newTLSRig(t, ca, "--client-cert-auth", "--trusted-ca-file", ca.File)
	cert, key := ca.Issue("registry")
	replica, _ := r.replica(append(trust, "--etcd-cert", cert, "--etcd-key", key)...)
	r.expectWorking(replica)
	r.expectShutOut("cannot connect to etcd", trust...)
}

// requirePassword makes a user that may touch only the registry's prefix, and returns its flags.
func (r *rig) requirePassword() []string {
	r.t.Helper()
	etcd, ctx := r.etcd(), r.ctx
	done := func(_ any, err error) { r.t.Helper(); r.must(err) }
	for _, user := range []string{"root", "registry"} {
		done(etcd.RoleAdd(ctx, user))
		done(etcd.UserAdd(ctx, user, etcdPassword))
		done(etcd.UserGrantRole(ctx, user, user))
	}
	done(etcd.RoleGrantPermission(ctx, "registry", "/kvregistry/", clientv3.GetPrefixRangeEnd("/kvregistry/"), clientv3.PermissionType(clientv3.PermReadWrite)))
	done(etcd.AuthEnable(ctx))
	file := testkit.WriteFile(r.t, r.Dir, "password", etcdPassword+"\n")
	return []string{"--etcd-user", "registry", "--etcd-password-file", file}
}

func TestEtcdPasswordOutlivesItsTokens(t *testing.T) {
	t.Parallel()
	const ttl = 6
	key := testkit.WriteFile(t, t.TempDir(), "jwt-key", rand.Text())
	for name, tokens := range map[string][]string{
		// A simple token lasts while it is used, and a JWT does not.
		"simple": {"--auth-token", "simple"},
		"jwt":    {"--auth-token", "jwt,sign-method=HS256,ttl=3s,priv-key=" + key},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, testcluster.Options{Members: 1, Flags: append(tokens, "--bcrypt-cost", "4")})
			login := r.requirePassword()
			replica, c := r.replica(login...)
			r.expectWorking(replica)
			boot := newBoot(1, ttl)
			r.register(c, "p", boot)
			table := r.router(c)
			time.Sleep((ttl + 2) * time.Second) // The lease and the token age on etcd's own clock.
			r.expectWorking(replica)

			// A restart forgets every token. The second replica starts with nobody to log in to.
			r.KillEtcd()
			late, _ := r.idleReplica(login...)
			r.must(late.Start())
			r.awaitLog(late, "etcd")
			r.must(r.StartEtcd(r.ctx))
			r.expectWorking(replica)
			r.expectWorking(late)
			r.expect(c, "p", boot)
			if states := table.states("p"); !slices.Equal(states, []engine.State{engine.Ready}) {
				t.Errorf("the router saw the engine as %v", states)
			}
			if strings.Contains(replica.Log()+late.Log(), etcdPassword) {
				t.Error("the password is in a log")
			}
		})
	}
}

func TestEtcdRefusesAWrongPasswordOrPrefix(t *testing.T) {
	r := newRig(t, testcluster.Options{Members: 1, Flags: []string{"--bcrypt-cost", "4"}})
	login := r.requirePassword()
	r.expectShutOut("permission denied", append(login, "--etcd-prefix", "/elsewhere")...)
	r.expectShutOut("user name is empty")

	wrong, _ := r.idleReplica("--etcd-user", "registry", "--etcd-password", "wrong")
	r.must(wrong.Start())
	eventually(t, "the replica exits", func() bool { return !wrong.Running() })
	r.awaitLog(wrong, "authentication failed")
	r.Replicas = slices.DeleteFunc(r.Replicas, func(other *testcluster.Replica) bool { return other == wrong })
}
