"""Asks the engine's agent, on the Unix socket that KVREGISTRY_AGENT names."""

import contextlib
import http.client
import json
import os
import socket
import sys
from urllib.parse import urlencode

# The agent answers within 10 s, even if the checkpoint's file system hangs.
_TIMEOUT = 15.0


def weights(model: str, revision: str | None, load_format: str, download_dir: str | None) -> str:
    """Returns the digest of the checkpoint, or "" if it is unknown or there is no agent. Call it after loading.

    The arguments are for an agent that cannot read the command line, as behind a start script.
    It raises if the agent does not answer. The plug-in then stays off, and the agent registers the digest itself.
    """
    path = os.environ.get("KVREGISTRY_AGENT")
    if not path:
        return ""
    # The engine's variables, which say where the hub's cache is, may differ from the agent's.
    cache = download_dir or getattr(sys.modules.get("huggingface_hub.constants"), "HF_HUB_CACHE", "")
    model = os.path.abspath(model) if os.path.isdir(model) else model
    commit = getattr(revision, "resolved", revision) or ""
    query = urlencode({"model": model, "revision": commit, "load_format": load_format, "download_dir": cache})
    with contextlib.closing(http.client.HTTPConnection("agent")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(_TIMEOUT)
        try:
            connection.sock.connect(path)
            connection.request("GET", f"/weights?{query}")
            return str(json.load(connection.getresponse())["weights"])
        except OSError as error:
            raise ConnectionError(f"the agent does not answer at {path}: {error}") from None
