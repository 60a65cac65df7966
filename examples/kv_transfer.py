"""Moves a KV cache between processes that know of each other only through the registry.

    python examples/kv_transfer.py prefill --connector nixl &
    python examples/kv_transfer.py decode --connector nixl

Both print a digest of their cache. Restart the prefill while `decode --reads 30` runs, and the digest follows it.
Both libraries listen on every interface, whatever --host says: run this on a network that you trust.
"""

import argparse
import contextlib
import ctypes
import hashlib
import os
import queue
import signal
import sys
import time
import uuid

from transfer_engines import ENGINES, Span, TransferEngine

import kvregistry

LAYERS, BLOCKS, HEADS, BLOCK_SIZE, HEAD_SIZE = 4, 8, 8, 16, 64
HEAD_BYTES = 2 * BLOCK_SIZE * HEAD_SIZE * 2  # K and V of one head in one block, as bfloat16


class Shard:
    """One TP rank's heads, laid out by layer, block and head, and registered with a transfer engine."""

    def __init__(self, name: str, connector: str, host: str, tp: int = 0, tp_size: int = 1) -> None:
        self.name, self.connector, self.host, self.tp, self.tp_size = name, connector, host, tp, tp_size
        self.heads = heads_of(tp, tp_size)
        self.block_len = len(self.heads) * HEAD_BYTES
        self.memory = ctypes.create_string_buffer(LAYERS * BLOCKS * self.block_len)
        base = ctypes.addressof(self.memory)
        self.layers = tuple(base + layer * BLOCKS * self.block_len for layer in range(LAYERS))
        self.engine: TransferEngine = ENGINES[connector](f"{name}-tp{tp}", host, base, len(self.memory))
        # Drops come on the watch's thread, and the transfer engine belongs to this one.
        self.drops: queue.SimpleQueue[kvregistry.Drop] = queue.SimpleQueue()

    def register(self, client: kvregistry.Client, role: str) -> kvregistry.Registration:
        boot_id = os.environ.get("KVREGISTRY_BOOT_ID") or str(uuid.uuid4())
        spec = kvregistry.Spec(
            role=role,
            connector=self.connector,
            model=kvregistry.Model("example", layers=LAYERS, kv_heads=HEADS),
            kv=kvregistry.KV(dtype="bfloat16", block_size=BLOCK_SIZE, layout="HND"),
            parallel=kvregistry.Parallel(tp=self.tp_size),
        )
        worker = kvregistry.Worker(
            rank=kvregistry.Rank(tp=self.tp),
            host=self.host,
            ports=self.engine.ports,
            engine_id=f"{self.name}-{boot_id[:8]}",
            kv_base_addrs=self.layers,
            block_lens=(self.block_len,) * LAYERS,
            payload=self.engine.payload,
        )
        return kvregistry.Registration(client, self.name, spec, [worker], boot_id=boot_id)

    def pull(self, peers: kvregistry.PeerCache, producer: str, wait: float) -> list[kvregistry.Drop]:
        """Reads this rank's heads from the producer, and returns the peers that it has dropped since the last time."""
        dropped = []
        with peers.hold(peers.handshake(producer=producer, consumer=self.name, tp=self.tp, wait=wait)) as handshake:
            while not self.drops.empty():
                dropped.append(self.drops.get())
                for worker in dropped[-1].workers:
                    self.engine.forget(worker)
            self.read(handshake)
        return dropped

    def read(self, handshake: kvregistry.Handshake) -> None:
        for peer in handshake.workers:
            if peer.action != "transfer":
                continue
            theirs = heads_of(peer.rank.tp, handshake.engine.parallel.tp)
            first, end = max(theirs.start, self.heads.start), min(theirs.stop, self.heads.stop)
            spans = [
                Span(
                    self.layers[layer] + block * self.block_len + (first - self.heads.start) * HEAD_BYTES,
                    peer.kv_base_addrs[layer] + block * peer.block_lens[layer] + (first - theirs.start) * HEAD_BYTES,
                    (end - first) * HEAD_BYTES,
                )
                for layer in range(*peer.layers)
                for block in range(BLOCKS)
            ]
            self.engine.read(peer, spans)

    def digest(self) -> str:
        return hashlib.sha256(self.memory.raw).hexdigest()[:16]


def heads_of(tp: int, tp_size: int) -> range:
    return range(tp * HEADS // tp_size, (tp + 1) * HEADS // tp_size)


def prefill(client: kvregistry.Client, shard: Shard) -> None:
    shard.memory.raw = os.urandom(len(shard.memory))
    with shard.register(client, "prefill") as registration:
        print(f"prefill holds {shard.digest()}", flush=True)
        while not registration.ended:
            time.sleep(0.5)


def decode(client: kvregistry.Client, shard: Shard, reads: int) -> bool:
    """Returns whether the last read succeeded."""
    succeeded = False
    with shard.register(client, "decode"), kvregistry.PeerCache(client, on_drop=shard.drops.put) as peers:
        for count in range(reads):
            time.sleep(1 if count else 0)
            try:
                for drop in shard.pull(peers, "example-prefill", wait=30):
                    print(f"decode dropped boot {drop.engine.boot_id}: {drop.reason}", flush=True)
                print(f"decode read {shard.digest()}", flush=True)
                succeeded = True
            except Exception as error:  # the producer can die in the middle of a read, and NIXL's errors have no base
                print(f"decode failed: {error}", file=sys.stderr)
                succeeded = False
    return succeeded


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", choices=["prefill", "decode"])
    parser.add_argument("--connector", choices=sorted(ENGINES), default="nixl")
    parser.add_argument("--host", default="127.0.0.1", help="this machine's IPv4 address, as peers reach it")
    parser.add_argument("--reads", type=int, default=1, help="how often the decode reads, a second apart")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), kvregistry.Client() as client:
            shard = Shard(f"example-{args.role}", args.connector, args.host)
            if args.role == "prefill":
                prefill(client, shard)
            elif not decode(client, shard, args.reads):
                return 1
    except (kvregistry.RegistryError, ImportError, OSError) as error:
        print(f"kv_transfer: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    # NIXL 1.5.1 can crash in a library's destructor as the interpreter exits. All output has been flushed.
    os._exit(main())
