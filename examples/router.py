"""An OpenAI-compatible router for prefill and decode engines, on kvregistry's watched table.

    python examples/router.py --listen 127.0.0.1:8000

It finds the registry by the KVREGISTRY_* variables, and never asks it during a request. It checks no credentials
itself, and passes Authorization on to the engines.
"""

import argparse
import contextlib
import http.client
import json
import logging
import random
import secrets
import socket
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

import kvregistry

ROUTES = ("/v1/completions", "/v1/chat/completions")
CALLBACKS = "/v1/metaserver/"
MAX_BODY = 64 << 20
NETWORK_ERRORS = (OSError, http.client.HTTPException)

Json = dict[str, Any]


class Refusal(Exception):
    def __init__(self, status: int, message: str, body: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.body = body or json.dumps({"error": {"message": message, "type": "router_error", "code": status}}).encode()


def model_names(engine: kvregistry.Summary) -> list[str]:
    served = engine.extra.get("served_model_names")
    return [
        engine.model.name,
        *(name for name in (served if isinstance(served, list) else ()) if isinstance(name, str)),
    ]


def pick(table: kvregistry.Table, model: object, callback_url: str) -> kvregistry.Transfer:
    """Picks a pair of one pool at random. A real router would weigh load and cached prefixes here."""
    producers, consumers = (
        [e for e in table.ready(role) if e.endpoint and (model is None or model in model_names(e))]
        for role in ("prefill", "decode")
    )
    why = f"{len(producers)} prefill and {len(consumers)} decode engines are ready"
    pool_of = {name: pool.id for pool in table.pools().pools for name in (*pool.prefill, *pool.decode)}
    for consumer in random.sample(consumers, len(consumers)):
        for producer in random.sample(producers, len(producers)):
            if producer.name == consumer.name:
                continue
            try:
                transfer = kvregistry.transfer(producer, consumer, callback_url=callback_url)
            except (kvregistry.Incompatible, kvregistry.Invalid) as error:
                why = error.detail
                continue
            if pool_of.get(producer.name) == pool_of.get(consumer.name):
                return transfer
    if not table.synced:
        why = f"the registry has not answered yet ({table.error})"
    raise Refusal(503, f"no pair of engines serves the model {model!r}: {why}")


class Call:
    """One leg's connection to its engine."""

    def __init__(self, leg: kvregistry.Leg, path: str, headers: dict[str, str], timeout: float) -> None:
        url = urlsplit(leg.endpoint)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self.leg, self.path, self.headers = leg, url.path.rstrip("/") + path, headers
        self.connection = kind(url.netloc, timeout=timeout)
        self.socket: socket.socket | None = None
        self.aborted = False

    def send(self, request: Json, other_reply: Json | None = None) -> http.client.HTTPResponse:
        body = json.dumps(kvregistry.apply_leg(self.leg, request, other_reply)).encode()
        try:
            self.connection.connect()
            self.socket = self.connection.sock
            if self.aborted:
                raise ConnectionAbortedError("the other leg failed")
            self.connection.request("POST", self.path, body, {**self.headers, **self.leg.headers})
            response = self.connection.getresponse()
            if response.status != 200:
                raise Refusal(response.status, f"{self.leg.name} answered {response.status}", response.read())
        except NETWORK_ERRORS as error:
            raise Refusal(502, f"{self.leg.name} at {self.leg.endpoint}: {error}") from error
        return response

    def fetch(self, request: Json, other_reply: Json | None = None) -> bytes:
        try:
            with self.send(request, other_reply) as response:
                return response.read()
        except NETWORK_ERRORS as error:
            raise Refusal(502, f"{self.leg.name} at {self.leg.endpoint}: {error}") from error
        finally:
            self.connection.close()

    def abort(self) -> None:
        """Hangs up, from any thread, which makes the engine abort the request."""
        self.aborted = True
        if self.socket is not None:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)


def parse_object(data: bytes, status: int, what: str) -> Json:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Refusal(status, f"{what} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise Refusal(status, f"{what} is not a JSON object")
    return value


class Router(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, host: str, port: int, table: kvregistry.Table, url: str | None, leg_timeout: float) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), Handler)
        self.table, self.leg_timeout = table, leg_timeout
        self.address = f"http://{f'[{host}]' if ':' in host else host}:{self.server_port}"
        self.url = (url or self.address).rstrip("/")
        self.callbacks: dict[str, Callable[[Json], None]] = {}


class Handler(BaseHTTPRequestHandler):
    server: Router
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120

    def do_GET(self) -> None:
        table = self.server.table
        if self.path == "/v1/models":
            names = sorted({name for engine in table.ready() for name in model_names(engine)})
            models = [{"id": name, "object": "model", "created": 0, "owned_by": "kvregistry"} for name in names]
            self.answer(200, json.dumps({"object": "list", "data": models}).encode())
        elif self.path == "/health":
            ready = {engine.name: engine.boot_id for engine in table.ready()}
            self.answer(200, json.dumps({"settled": table.settled, "ready": ready}).encode())
        else:
            self.answer(404, Refusal(404, f"no route {self.path}").body)

    def do_POST(self) -> None:
        try:
            request = self.read_request()
            callback = self.server.callbacks.pop(self.path, None)
            if urlsplit(self.path).path in ROUTES:
                self.route(request)
            elif callback:
                callback(request)
                self.answer(200, b"{}")
            else:
                raise Refusal(404, f"no route {self.path}")
        except Refusal as refusal:
            self.answer(refusal.status, refusal.body)

    def read_request(self) -> Json:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_BODY:
            self.close_connection = True
            raise Refusal(413 if length.isdecimal() else 411, f"give a Content-Length of at most {MAX_BODY}")
        return parse_object(self.rfile.read(int(length)), 400, "the request")

    def route(self, request: Json) -> None:
        request.pop("kv_transfer_params", None)  # they tell an engine whom to dial, which is not the caller's choice
        callback = CALLBACKS + secrets.token_urlsafe()
        transfer = pick(self.server.table, request.get("model"), self.server.url + callback)
        headers = {"Content-Type": "application/json"}
        authorization = self.headers.get("Authorization")
        if authorization:
            headers["Authorization"] = authorization
        producer, consumer = (
            Call(leg, self.path, headers, self.server.leg_timeout) for leg in (transfer.producer, transfer.consumer)
        )
        failures: list[Refusal] = []

        def prefill(other_reply: Json | None = None) -> None:
            try:
                producer.fetch(request, other_reply)
            except Refusal as refusal:
                # The consumer would wait for KV that is not coming.
                failures.append(refusal)
                consumer.abort()

        reply = None
        if transfer.order == "sequential":
            reply = parse_object(producer.fetch(request), 502, f"the reply of {transfer.producer.name}")
        elif transfer.order == "concurrent":
            threading.Thread(target=prefill, daemon=True).start()
        else:
            self.server.callbacks[callback] = lambda params: prefill({"kv_transfer_params": params})
        finished = False
        try:
            with consumer.send(request, reply) as response:
                finished = self.relay(response, transfer.transfer_id, failures)
        except Refusal as refusal:
            raise (failures[0] if failures else refusal) from None
        finally:
            self.server.callbacks.pop(callback, None)
            consumer.connection.close()
            if not finished:
                producer.abort()

    def relay(self, response: http.client.HTTPResponse, transfer_id: str, failures: list[Refusal]) -> bool:
        """Passes the consumer's reply on as it comes, and returns whether it was whole."""
        self.send_response(200)
        self.send_header("Content-Type", response.getheader("Content-Type", "application/json"))
        self.send_header("X-Request-Id", transfer_id)
        self.send_header("Transfer-Encoding", "chunked")
        try:
            self.end_headers()
            for part in iter(lambda: response.read1(1 << 16), b""):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
            if not response.length and not failures:
                self.wfile.write(b"0\r\n\r\n")
                return True
        except NETWORK_ERRORS as error:
            self.log_error("transfer %s broke off: %s", transfer_id, failures[0] if failures else repr(error))
        # Without its last chunk, the caller can tell that the reply was cut.
        self.close_connection = True
        return False

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--listen", default="127.0.0.1:8000", help="host:port (default %(default)s)")
    parser.add_argument("--url", help="this router as engines reach it, for connectors that call back")
    parser.add_argument("--timeout", type=float, default=600, help="seconds that an engine may stay silent")
    args = parser.parse_args()
    host, _, port = args.listen.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        parser.error(f"--listen is {args.listen!r}: want host:port")
    if not args.timeout > 0:
        parser.error(f"--timeout is {args.timeout}: want more than 0")
    logging.basicConfig(level=logging.INFO)
    try:
        with kvregistry.Table(kvregistry.Client()) as table:
            with contextlib.suppress(kvregistry.Unavailable):
                table.wait(timeout=2)
            with Router(host.strip("[]"), int(port), table, args.url, args.timeout) as router:
                print(f"listening on {router.address}", flush=True)
                router.serve_forever()
    except (kvregistry.RegistryError, OSError) as error:
        sys.exit(f"router: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
