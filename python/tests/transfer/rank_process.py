"""One TP rank of an engine. It is told only the registry's address, and answers each line of stdin with JSON."""

import argparse
import json
import os
import sys
from pathlib import Path

from kv_transfer import Shard

import kvregistry


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("name", "role", "connector"):
        parser.add_argument(name)
    parser.add_argument("tp", type=int)
    parser.add_argument("tp_size", type=int)
    parser.add_argument("file", type=Path, help="what a prefill holds, or where a decode writes what it read")
    parser.add_argument("--cache-forever", action="store_true")
    args = parser.parse_args()

    # The libraries log to stdout.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    shard = Shard(args.name, args.connector, "127.0.0.1", args.tp, args.tp_size)
    if args.role == "prefill":
        shard.memory.raw = args.file.read_bytes()
    client = kvregistry.Client()
    kept = None
    with shard.register(client, args.role) as own, kvregistry.PeerCache(client, on_drop=shard.drops.put) as peers:
        own.wait(60)
        print(json.dumps({}), file=answers)
        for line in sys.stdin:
            producer, boot_id = line.split()
            shard.memory.raw = bytes(len(shard.memory))
            answer = {"dropped": [], "error": None}
            try:
                if args.cache_forever:
                    kept = kept or client.handshake(producer=producer, consumer=args.name, tp=args.tp)
                    shard.read(kept)
                else:
                    await_watch(peers, producer, boot_id)
                    drops = shard.pull(peers, producer, wait=30)
                    answer["dropped"] = [[drop.engine.boot_id, [w.rank.tp for w in drop.workers]] for drop in drops]
            except Exception as error:
                answer["error"] = repr(error)
            args.file.write_bytes(shard.memory.raw)
            print(json.dumps(answer | {"misses": peers.stats().misses}), file=answers)


def await_watch(peers: kvregistry.PeerCache, producer: str, boot_id: str) -> None:
    """Waits for the watch to report the boot, as it would long before a restarted engine has loaded its model."""
    peers.table.wait(lambda: any(e.name == producer and e.boot_id == boot_id for e in peers.table.ready()), 60)


if __name__ == "__main__":
    main()
