"""What `make dist` has built, installed as a user would."""

import json
import subprocess
import sys
import zipfile

import pytest

from registry_process import ROOT, Process, clean_environment

DIST = ROOT / "dist"
LOAD_PLUGINS = """
from importlib.metadata import distribution
for point in distribution("kvregistry").entry_points:
    point.load()()
    print(point.group)
"""
FIND_ITSELF = """
import kvregistry
with kvregistry.Table(kvregistry.Client()) as table:
    table.wait(lambda: table.get("d0"), timeout=60)
    print(table.get("d0").role)
"""


def run(*command) -> str:
    return subprocess.run(command, env=clean_environment(), check=True, stdout=subprocess.PIPE, text=True).stdout


def install(directory, *arguments):
    """Returns the bin folder of a new environment."""
    run(sys.executable, "-m", "venv", directory)
    run(directory / "bin" / "pip", "install", "-q", "--disable-pip-version-check", *arguments)
    groups = run(directory / "bin" / "python", "-I", "-c", LOAD_PLUGINS).split()
    assert set(groups) == {"sglang.srt.plugins", "vllm.general_plugins"}
    return directory / "bin"


@pytest.mark.parametrize(("arch", "machine"), [("amd64", "x86_64"), ("arm64", "aarch64")])
def test_a_platforms_wheel_has_its_binary(arch, machine):
    (path,) = DIST.glob(f"*-py3-none-manylinux2014_{machine}.whl")
    with zipfile.ZipFile(path) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/bin/kvregistry"))
        assert wheel.read(name) == (DIST / f"kvregistry-linux-{arch}").read_bytes()


def test_one_install_gives_the_server_the_agent_and_the_plugins(tmp_path):
    tools = install(tmp_path / "venv", "--no-index", "--find-links", DIST, "kvregistry")
    serve = [tools / "kvregistry", "serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path / "data"]
    with Process(serve, output="stderr") as server:
        url = json.loads(server.line_matching('"listening"'))["url"]
        agent = [tools / "kvregistry", "agent", "--server", url, "--name", "d0", "--role", "decode", "--model", "m"]
        assert run(*agent, "--", tools / "python", "-I", "-c", FIND_ITSELF) == "decode\n"


def test_an_install_from_a_git_url_gives_the_package_alone(tmp_path):
    tools = install(tmp_path / "venv", f"git+{ROOT.as_uri()}#subdirectory=python")
    assert not (tools / "kvregistry").exists()
