import uuid

import pytest
from chromium import chromium
from etcd_server import etcd_server, is_settled
from playwright.sync_api import expect
from stand_ins import Namespace

from registry_process import WAIT_TIMEOUT, RegistryProcess, eventually

expect.set_options(timeout=WAIT_TIMEOUT * 1000)


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with RegistryProcess(tmp_path_factory.mktemp("data")) as registry:
        yield registry


@pytest.fixture
def namespace(registry):
    return Namespace(registry.url, f"test-{uuid.uuid4().hex[:8]}")


@pytest.fixture(scope="session")
def replicas(tmp_path_factory):
    with etcd_server(tmp_path_factory.mktemp("etcd")) as (_, address):
        flags = tmp_path_factory.mktemp("unused"), "--etcd-endpoints", address
        with RegistryProcess(*flags) as first, RegistryProcess(*flags) as second:
            eventually(lambda: all(is_settled(replica.url) for replica in (first, second)))
            yield first, second


@pytest.fixture
def two_sides(replicas):
    """One namespace through two replicas: the page's, and another that the fleet writes to."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    return [Namespace(replica.url, name) for replica in replicas]


@pytest.fixture
def device():
    return {"viewport": {"width": 1400, "height": 900}}


@pytest.fixture
def page(browser, device):
    """Fails the test on a script error, a breach of the page's policy, or a request to another machine."""
    page = browser.new_page(**device)
    page.set_default_timeout(WAIT_TIMEOUT * 1000)
    page.faults = []
    page.on("pageerror", lambda error: page.faults.append(error.stack))
    # Chromium logs every refused request, and many tests are about those.
    page.on("console", lambda line: line.text.startswith("Failed to load resource") or page.faults.append(line.text))
    page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or page.faults.append(sent.url))
    yield page
    page.close()
    assert page.faults == []
