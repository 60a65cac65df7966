import os
import uuid

import pytest

import kvregistry
from fault_proxy import FaultProxy
from registry_process import RegistryProcess


def pytest_collection_modifyitems(items):
    """Starts the slow tests first and side by side: pytest-xdist deals out two tests at a time."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is not None)
    slow = sum(item.get_closest_marker("slow") is not None for item in items)
    for position in range(slow):
        items.insert(2 * position, items.pop())


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    """Keeps the settings of whoever runs the tests, which may name a real registry, away from them."""
    for key in list(os.environ):
        if key.startswith("KVREGISTRY_") and not key.startswith("KVREGISTRY_TEST_"):
            monkeypatch.delenv(key)


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """A server that tests share, each in its own namespace."""
    with RegistryProcess(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture
def own_registry(tmp_path):
    """A server that the test may stop."""
    with RegistryProcess(tmp_path / "data") as server:
        yield server


@pytest.fixture
def client(registry):
    with kvregistry.Client(registry.url, namespace=uuid.uuid4().hex, timeout=30) as client:
        yield client


@pytest.fixture
def env(registry, client):
    """Points a child process at the test's namespace."""
    return {"KVREGISTRY_SERVER": registry.url, "KVREGISTRY_NAMESPACE": client.namespace}


@pytest.fixture
def proxy(registry):
    with FaultProxy(registry.url) as proxy:
        yield proxy


@pytest.fixture
def proxied(proxy, client):
    """The test's namespace, by way of the proxy."""
    with kvregistry.Client(proxy.url, namespace=client.namespace, timeout=30) as proxied:
        yield proxied
