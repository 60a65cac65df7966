"""Runs a release's Python client against today's server."""

import queue
import time

import kvregistry as kv

client = kv.Client()
drops = queue.Queue()


def wait_for(what, condition):
    """Has no limit of its own, as the test has one."""
    print("waiting for", what)
    while not condition():
        time.sleep(0.01)


def register(name, role, address):
    spec = kv.Spec(role=role, connector="nixl", endpoint=f"http://{name}.example", model=kv.Model("m"))
    worker = kv.Worker(host="192.0.2.10", ports={"side_channel": 5600}, kv_base_addrs=(address,), payload=name.encode())
    registration = kv.Registration(client, name, spec, [worker], ttl=5).start()
    registration.wait()
    return registration


with kv.Table(client) as table, kv.PeerCache(client, on_drop=drops.put) as peers:

    def wait_for_engine(registration, state):
        wanted = (registration.boot_id, state)
        wait_for(f"p to be {state}", lambda: any((e.boot_id, e.state) == wanted for e in table.engines()))

    def peer_address():
        return peers.handshake(producer="p", consumer="d").workers[0].kv_base_addrs[0]

    decode, first = register("d", "decode", 0x1000), register("p", "prefill", 2**64 - 1)
    wait_for_engine(first, "ready")
    assert client.lookup("p").workers[0].payload == b"p"
    assert client.transfer("p", "d").consumer.endpoint == "http://d.example"
    assert peer_address() == 2**64 - 1

    second = register("p", "prefill", 0x2000)
    drop = drops.get()
    assert (drop.reason, drop.engine.boot_id) == ("superseded", first.boot_id), drop
    assert peer_address() == 0x2000
    wait_for_engine(second, "ready")
    wait_for("the first boot to end", lambda: first.ended)
    assert isinstance(first.error, kv.Superseded), first.error

    wait_for("the server to stop", lambda: table.error)
    assert peer_address() == 0x2000
    wait_for("the server to return", lambda: table.settled)
    second.update(ready=False)
    wait_for_engine(second, "unready")
    second.close()
    drop = drops.get()
    assert (drop.reason, drop.engine.boot_id) == ("stopped", second.boot_id), drop
    decode.close()
