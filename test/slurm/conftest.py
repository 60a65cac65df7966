import socket
import uuid
from collections.abc import Iterator
from pathlib import Path

import pytest
from cluster import REGISTRY, Cluster, User, eventually

import kvregistry


def pytest_sessionstart() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("Slurm and the routers listen on every interface: run this with `make test-slurm`")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    with Cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def user(cluster: Cluster, tmp_path: Path) -> Iterator[User]:
    yield User(cluster, tmp_path, str(uuid.uuid4()))
    cluster.run("scancel", "--partition", "all")
    eventually(lambda: not cluster.run("squeue", "--noheader"))


@pytest.fixture
def registry(cluster: Cluster, user: User) -> Iterator[kvregistry.Client]:
    with kvregistry.Client(REGISTRY, namespace=user.namespace, token_file=cluster.token, ca_cert=cluster.ca) as client:
        yield client
