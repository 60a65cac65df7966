"""Engines for tests."""

import uuid

import kvregistry as k


def spec(role="prefill", tp=1, dp=1, model="m", revision="", **fields) -> k.Spec:
    return k.Spec(
        role=role, model=k.Model(model, revision, layers=4, kv_heads=8), parallel=k.Parallel(tp=tp, dp=dp), **fields
    )


def worker(address=0x1000, tp=0, dp=0, **fields) -> k.Worker:
    place = {"host": "192.0.2.10", "ports": {"side_channel": 5600 + dp}, "rank": k.Rank(dp=dp, tp=tp)}
    return k.Worker(kv_base_addrs=(address,), **(place | fields))


class Boot:
    """A boot that is registered once, with a TTL that outlasts any test."""

    def __init__(self, client, name, address=0x1000, role="prefill", tp=1, dp=1, ttl=300, ranks=None, **fields):
        self.client, self.name, self.ttl = client, name, ttl
        self.spec = spec(role, tp, dp, **fields)
        self.id, self.lease = str(uuid.uuid4()), str(uuid.uuid4())
        self.seq = 0
        self.publish(address, ranks)

    def engine_id(self, dp=0):
        return f"{self.id}_dp{dp}"

    def publish(self, address=0x1000, ranks=None, ready=True, **fields):
        self.seq += 1
        sizes = self.spec.parallel
        workers = [
            worker(address + tp, tp, dp, engine_id=self.engine_id(dp), **fields)
            for dp in range(0 if self.spec.workerless else sizes.dp)
            for tp in ranks or range(sizes.tp)
        ]
        held = {"boot_id": self.id, "lease": self.lease, "ttl": self.ttl, "seq": self.seq, "ready": ready}
        self.engine = self.client.register(self.name, self.spec, workers, **held).engine

    def stop(self, reason="stopped"):
        self.client.release(self.lease, reason)


class UndialledBoot(Boot):
    """A peer for an engine under an agent, which would dial a control port at the example address."""

    def publish(self, *args, **fields):
        super().publish(*args, **{"ports": {"rpc": 6000}} | fields)
