"""Compares a hit in the peer cache with asking the server, interleaved in one run, and prints JSON."""

import argparse
import json
import os
import statistics
import sys
import time
import uuid
from collections.abc import Callable

import kvregistry

TP, LAYERS, PAYLOAD_BYTES = 8, 80, 13_000


def timed(call: Callable[[], object]) -> int:
    began = time.perf_counter_ns()
    call()
    return time.perf_counter_ns() - began


def measure(client: kvregistry.Client, rounds: int) -> dict[str, float]:
    name = f"bench-{uuid.uuid4().hex[:8]}"
    spec = kvregistry.Spec(role="prefill", model=kvregistry.Model("bench"), parallel=kvregistry.Parallel(tp=TP))
    workers = [
        kvregistry.Worker(
            rank=kvregistry.Rank(tp=tp),
            host="192.0.2.10",
            ports={"side_channel": 5600},
            kv_base_addrs=tuple(0x7F3A00000000 + (layer << 30) for layer in range(LAYERS)),
            block_lens=(32768,) * LAYERS,
            payload=os.urandom(PAYLOAD_BYTES),
        )
        for tp in range(TP)
    ]
    with kvregistry.Registration(client, name, spec, workers) as own, kvregistry.PeerCache(client) as peers:
        own.wait()
        peers.table.wait(lambda: peers.table.get(name))
        if peers.lookup(name, tp=0).workers != client.lookup(name, tp=0).workers:
            sys.exit("cache_hit: the cache and the server disagree")
        hits, asks = [], []
        for _ in range(rounds):
            hits.append(timed(lambda: peers.lookup(name, tp=0)))
            asks.append(timed(lambda: client.lookup(name, tp=0)))
        if peers.stats().hits != rounds:
            sys.exit(f"cache_hit: not every lookup was a hit: {peers.stats()}")
    hit, ask = statistics.median(hits), statistics.median(asks)
    return {"rounds": rounds, "hit_median_ns": hit, "server_median_ns": ask, "ratio": round(ask / hit, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="the registry's URL")
    parser.add_argument("--rounds", type=int, default=2000)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        with kvregistry.Client(args.server) as client:
            print(json.dumps(measure(client, args.rounds)))
    except kvregistry.RegistryError as error:
        sys.exit(f"cache_hit: {error}")


if __name__ == "__main__":
    main()
