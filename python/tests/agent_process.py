"""The real agent, around a stand-in for an engine's API server. Tests play the engine's ranks themselves."""

import contextlib
import signal
import socket
import sys

from registry_process import Process, binary

_API_SERVER = """
import http.server, os, sys

class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()

    def log_message(self, *args):
        pass

server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Health)
print(os.environ["KVREGISTRY_AGENT"], flush=True)
server.serve_forever()
"""


def _reserve_two_ports(stack):
    """Returns the first of two in a row. They stay bound, so that only a listener with SO_REUSEADDR can take them."""
    while True:
        first, second = (stack.enter_context(socket.socket()) for _ in range(2))
        first.bind(("127.0.0.1", 0))
        port = first.getsockname()[1]
        with contextlib.suppress(OSError, OverflowError):
            second.bind(("127.0.0.1", port + 1))
            first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            return port


class Agent(Process):
    def __init__(self, url, namespace, name, *flags):
        self._ports = contextlib.ExitStack()
        port = _reserve_two_ports(self._ports)
        self.endpoint = f"http://127.0.0.1:{port}"
        command = [binary(), "agent", "--name", name, "--endpoint", self.endpoint, *flags]
        env = {"KVREGISTRY_SERVER": url, "KVREGISTRY_NAMESPACE": namespace}
        super().__init__([*command, "--", sys.executable, "-c", _API_SERVER, port], env)
        self.socket = self.line()
        self.env = {"KVREGISTRY_AGENT": self.socket}

    def __exit__(self, *exc_info):
        self.process.send_signal(signal.SIGCONT)
        self.kill(signal.SIGINT)
        self._ports.close()
