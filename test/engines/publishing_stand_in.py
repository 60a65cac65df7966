"""A stand-in for `vllm serve` that only publishes KV events, in vLLM's format. Prompts are token ids."""

import argparse
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import msgpack
import zmq

BLOCK_SIZE = 16


class Cache:
    def __init__(self, config: dict[str, Any]) -> None:
        self.requests = 0
        self._topic, self._sequence = config["topic"].encode(), 0
        self._blocks: set[int] = set()
        self._lock = threading.Lock()
        self._socket = zmq.Context().socket(zmq.PUB)
        self._socket.bind(config["endpoint"])

    def store(self, tokens: list[int]) -> None:
        """Publishes the whole blocks of a prompt that are new."""
        ends = range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE)
        hashes = [hash(tuple(tokens[:end])) % 2**64 for end in ends]
        with self._lock:
            self.requests += 1
            old = len(self._blocks.intersection(hashes))
            if old == len(hashes):
                return
            self._blocks.update(hashes)
            event = {
                "type": "BlockStored",
                "block_hashes": hashes[old:],
                "parent_block_hash": hashes[old - 1] if old else None,
                "token_ids": tokens[old * BLOCK_SIZE : ends[-1]],
                "block_size": BLOCK_SIZE,
                "lora_id": None,
                "medium": "GPU",
                "lora_name": None,
            }
            batch = msgpack.packb([time.time(), [event], 0])
            self._socket.send_multipart([self._topic, self._sequence.to_bytes(8, "big"), batch])
            self._sequence += 1


def serve(model: str, host: str, port: int, config: dict[str, Any]) -> None:
    cache = Cache(config)

    def metrics() -> str:
        return (
            f'vllm:cache_config_info{{block_size="{BLOCK_SIZE}",engine="0",num_gpu_blocks="4096"}} 1\n'
            "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\nvllm:kv_cache_usage_perc 0\n"
            f'vllm:request_success_total{{engine="0"}} {cache.requests}\n'
        )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            routes = {
                "/health": "",
                "/load": {"server_load": 0},
                "/metrics": metrics(),
                "/version": {"version": "0.36.0"},
                "/v1/models": {"data": [{"id": model, "owned_by": "vllm"}]},
                "/kv_event_sources": {"0": config},
            }
            self.reply(routes.get(self.path))

        def do_POST(self) -> None:
            tokens = json.loads(self.read_body()).get("prompt", [])
            if self.path.endswith("/render"):
                self.reply([{"token_ids": tokens}])
            else:
                cache.store(tokens)
                self.reply({"model": model, "choices": [{"index": 0, "text": "stored"}]})

        def read_body(self) -> bytes:
            if "Content-Length" in self.headers:
                return self.rfile.read(int(self.headers["Content-Length"]))
            body = b""
            while size := int(self.rfile.readline(), 16):  # Envoy sends chunks.
                body += self.rfile.read(size + 2)[:size]
            self.rfile.readline()
            return body

        def reply(self, body: Any) -> None:
            data = (body if isinstance(body, str) else json.dumps(body)).encode()
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Type", "text/plain" if isinstance(body, str) else "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *args: Any) -> None:
            pass

    ThreadingHTTPServer((host, port), Handler).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--kv-events-config", type=json.loads)
    given = parser.parse_args()
    serve(given.model, given.host, given.port, given.kv_events_config)
