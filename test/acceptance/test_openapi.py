"""Schemathesis against the real binary. EXAMPLES and SEED in the environment make a longer or another run."""

import os
import subprocess
import sys
from pathlib import Path

from stand_ins import Namespace, make_token

from registry_process import RegistryProcess, clean_environment

HERE = Path(__file__).parent


def test_generated_requests_get_documented_replies(tmp_path):
    tokens = tmp_path / "tokens.yaml"
    token = make_token(tokens, "fuzzer", "admin")
    with RegistryProcess(tmp_path / "data", "--tokens", tokens) as registry:
        namespace = Namespace(registry.url, token=token)
        namespace.boot("prefill-0", "prefill", tp=2)
        lease = namespace.boot("decode-0", "decode", tp=4)["lease"]
        namespace.call("PUT", f"/feed-leases/{lease}", {"kind": "smg", "router": "http://gateway", "ttl_seconds": 300})
        run = subprocess.run(
            [
                *[Path(sys.executable).with_name("schemathesis"), "--config-file", HERE / "schemathesis.toml"],
                *["run", f"{registry.url}/openapi.json", "--checks", "all"],
                *["--header", f"Authorization: Bearer {token}", "--suppress-health-check", "all"],
                *["--max-examples", os.environ.get("EXAMPLES", "10"), "--seed", os.environ.get("SEED", "1")],
            ],
            cwd=tmp_path,
            env=clean_environment() | {"PYTHONPATH": str(HERE), "LIVE_LEASE": lease, "NO_PROXY": "127.0.0.1"},
        )
    assert run.returncode == 0
