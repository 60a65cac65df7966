"""Real Slurm on three nodes and a login node, each a network namespace, and a registry with TLS and tokens."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fleet import ROUTERS
from network import FRONT, Host
from stand_in import PROGRAM

from registry_process import ROOT, binary

T = TypeVar("T")

REGISTRY = "https://login:7600"
STAND_INS = Path(__file__).parent / "stand_ins"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}/state
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/%n.pid
SlurmdSpoolDir={0}/spool-%n
SlurmdLogFile={0}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=n[1-3] CPUs=64 RealMemory=65536 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
"""


def eventually(condition: Callable[[], T], timeout: float = 180) -> T:
    """Asks twice a second, as most conditions start a process."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.5)
    return value


class Cluster(contextlib.ExitStack):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory, self.ca = directory, directory / "tls" / "ca.crt"
        self.env = {
            "PATH": os.pathsep.join(map(str, [directory / "bin", STAND_INS, ROUTERS, os.environ["PATH"]])),
            "SLURM_CONF": str(directory / "slurm.conf"),
        }

    def run(self, *command: object, env: dict[str, str] | None = None, cwd: Path | None = None) -> str:
        words, env = [str(word) for word in command], self.env | (env or {})
        return subprocess.check_output(words, env=env, cwd=cwd or self.directory, text=True).strip()

    def start(self) -> None:
        (self.directory / "bin").mkdir()
        (self.directory / "bin" / "kvregistry").symlink_to(binary())
        self.run("ip", "link", "add", "name", "front", "up", "type", "bridge")
        self.run("ip", "address", "add", f"{FRONT}.254/24", "dev", "front")
        self._login = self._host("login", 1)
        self._start_slurm([self._host(f"n{i}", 10 + i) for i in (1, 2, 3)])
        self.run("kvregistry", "cert", "login")
        self.token = self.directory / "token"
        self.token.write_text(self.run("kvregistry", "token", "--name", "jobs", "--role", "worker", "-n", "*"))
        self.start_registry()

    def _host(self, name: str, number: int) -> Host:
        host = Host(self.directory, name, number)
        self.callback(host.lose_power)
        return host

    def _start_slurm(self, nodes: list[Host]) -> None:
        here = self.directory
        (here / "slurm.conf").write_text(CONFIGURATION.format(here))
        (here / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (here / "gres.conf").write_text(f"Name=gpu File={here}/gpu[0-7]\n")
        for gpu in range(8):
            (here / f"gpu{gpu}").symlink_to(os.devnull)  # Slurm numbers only GPUs that are devices.
        self.run("mungekey", "--create", "--keyfile", here / "munge.key-file")
        files = [f"--{name}={here}/munge.{name}" for name in ("key-file", "socket", "pid-file", "seed-file")]
        # --force, as the test's folder is closed to other users.
        self._login.run("munged", ["munged", "--foreground", "--force", *files], self.env)
        eventually((here / "munge.socket").exists)
        self._login.run("slurmctld", ["slurmctld", "-D"], self.env)
        for node in nodes:
            node.run("slurmd", ["slurmd", "-D", "-N", node.name], self.env)
        eventually(lambda: self.run("sinfo", "--noheader", "--format", "%D %t") == "3 idle")

    def start_registry(self) -> None:
        files = {"tokens": "tokens.yaml", "tls-cert": "tls/tls.crt", "tls-key": "tls/tls.key", "data-dir": "data"}
        flags = [f"--{flag}={self.directory / name}" for flag, name in files.items()]
        self.registry = self._login.run("serve", [binary(), "serve", "--listen=:7600", "--settle=0s", *flags], {})
        self.registry.eventually(lambda: "listening" in self.registry.log())


@dataclass
class Job:
    cluster: Cluster
    id: str

    def field(self, name: str) -> str:
        return self.cluster.run("squeue", "--noheader", "--states=all", "--jobs", self.id, f"--Format={name}:80")

    def await_end(self) -> tuple[str, int]:
        """Returns the job's state and exit code."""
        eventually(lambda: self.field("State") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"), 240)
        return self.field("State"), int(self.field("exit_code")) >> 8

    def drain(self) -> None:
        self.cluster.run("scancel", "--signal", "URG", self.id)


@dataclass
class User:
    """Submits the shipped scripts from one directory, for one namespace of the registry."""

    cluster: Cluster
    directory: Path
    namespace: str

    def sbatch(self, options: str, script: str, **variables: str) -> Job:
        settings = {"SERVER": REGISTRY, "NAMESPACE": self.namespace}
        settings |= {"CA_CERT": str(self.cluster.ca), "TOKEN_FILE": str(self.cluster.token)}
        env = {f"KVREGISTRY_{name}": value for name, value in settings.items()}
        env |= {"PYTHONPATH": str(STAND_INS), "STAND_IN": str(PROGRAM), "HOME": str(self.directory)}
        env |= {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        name, *arguments = script.split()
        command = ["sbatch", "--parsable", *options.split(), ROOT / "deploy" / "slurm" / name, *arguments]
        return Job(self.cluster, self.cluster.run(*command, env=env | variables, cwd=self.directory))
