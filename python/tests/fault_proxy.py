"""A TCP proxy in front of the real server, which can hold back chosen requests or replies."""

import contextlib
import re
import socket
import threading

from registry_process import WAIT_TIMEOUT


class Gate:
    """Holds what it catches until open()."""

    def __init__(self, pattern, once):
        self.pattern, self.once = pattern, once
        self.caught, self.opened = threading.Event(), threading.Event()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.open()

    def open(self):
        self.opened.set()

    def await_catch(self):
        assert self.caught.wait(WAIT_TIMEOUT), f"nothing matched {self.pattern}"

    def pass_(self, request):
        if re.search(self.pattern, request) and not (self.once and self.caught.is_set()):
            self.caught.set()
            self.opened.wait(2 * WAIT_TIMEOUT)


class FaultProxy:
    def __init__(self, url):
        host, _, port = url.removeprefix("http://").rpartition(":")
        self._upstream = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.requests, self.connections = [], 0
        self._away = False
        self._sockets, self._request_gates, self._reply_gates = [], [], []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.go_away()
        _hang_up(self._listener)
        for gate in self._request_gates + self._reply_gates:
            gate.open()
        for sock in [self._listener, *self._sockets]:
            sock.close()

    def count(self, pattern):
        return sum(bool(re.search(pattern, request)) for request in self.requests)

    def hold_requests(self, pattern, once=False):
        gate = Gate(pattern, once)
        self._request_gates.append(gate)
        return gate

    def hold_replies(self, pattern, once=False):
        gate = Gate(pattern, once)
        self._reply_gates.append(gate)
        return gate

    def go_away(self):
        self._away = True
        for sock in list(self._sockets):
            _hang_up(sock)

    def come_back(self):
        self._away = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._sockets.append(near)
                self.connections += 1
                try:
                    if self._away:
                        raise ConnectionRefusedError
                    far = socket.create_connection(self._upstream)
                except OSError:
                    _hang_up(near)
                    continue
                self._sockets.append(far)
                current = [""]
                for job in ((near, far, current, self._request_gates), (far, near, current, self._reply_gates)):
                    threading.Thread(target=self._pump, args=job, daemon=True).start()

    def _pump(self, source, sink, current, gates):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for data in iter(lambda: source.recv(1 << 16), b""):
                line = re.match(rb"([A-Z]+ /\S*) HTTP/1.1\r\n", data)
                if line:
                    current[0] = line[1].decode()
                    self.requests.append(current[0])
                for gate in list(gates):
                    gate.pass_(current[0])
                sink.sendall(data)
        _hang_up(source)
        _hang_up(sink)


def _hang_up(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
