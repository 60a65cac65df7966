import dataclasses
import re
import sys
from types import SimpleNamespace

import pytest

from kvregistry.plugins.core import versions
from kvregistry.plugins.core.hooks import Changes, Hooks, HooksDiffer, require
from registry_process import ROOT


class Worker:
    agents = ()

    def read(self, req_id, meta, added_later=None): ...


def test_every_difference_is_named_and_an_added_parameter_is_none():
    hooks = Hooks(methods={"read": ("req_id", "meta"), "drop": ()}, attributes=("agents", "lock"))
    with pytest.raises(HooksDiffer, match=r"^Worker\.lock is missing; Worker\.drop\(\) is missing$"):
        require(Worker(), hooks)


@pytest.mark.parametrize("target", [Worker, Worker()])
def test_reordered_parameters_are_named(target):
    with pytest.raises(HooksDiffer, match=r"read takes \(req_id, meta, added_later\), not \(meta, req_id\)"):
        require(target, Hooks(methods={"read": ("meta", "req_id")}))


def test_a_record_is_checked_by_its_fields():
    record = dataclasses.make_dataclass("Record", ["engine_id"])
    with pytest.raises(HooksDiffer, match=r"^Record\.block_lens is missing$"):
        require(record, Hooks(attributes=("engine_id", "block_lens")))


def test_closing_undoes_every_change_to_an_object_and_its_class():
    worker, stock = Worker(), vars(Worker)["read"]
    worker.lock = "stock"
    with Changes() as changes:
        changes.set(Worker, "read", lambda self, req_id, meta: req_id)
        changes.wrap(worker, "read", lambda read, req_id: 2 * read(req_id, None))
        changes.set(worker, "lock", "ours")
        assert (worker.read(21), worker.lock) == (42, "ours")
    assert (vars(worker), vars(Worker)["read"]) == ({"lock": "stock"}, stock)


@pytest.mark.parametrize("version", ["0.36.0", "0.36.0+cu130", "0.32.0+cpu"])
def test_a_tested_release_is_known_without_its_local_suffix(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    versions.require("nixl")
    with pytest.raises(versions.Untested):
        versions.require("flagcx")


@pytest.mark.parametrize("version", ["9.0.0", "0.36.99", "0.36.0rc1", "0.36.0.dev7+g1a2b3c", "0.36", "0.31.0", "dev"])
def test_any_other_release_needs_force(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    for check in (lambda: versions.require("nixl"), lambda: versions.require_any("vllm")):
        monkeypatch.setenv("KVREGISTRY_PLUGINS", "on")
        with pytest.raises(versions.Untested, match=r"0\.36\.0.*, not .*KVREGISTRY_PLUGINS=force"):
            check()
        monkeypatch.setenv("KVREGISTRY_PLUGINS", "Force")
        check()


def test_ascends_plugins_need_a_tested_release_of_both_packages(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.35.0"))
    monkeypatch.setattr("importlib.metadata.version", {"vllm-ascend": "9.0.0"}.get)
    with pytest.raises(versions.Untested, match=r"vllm-ascend .*, not 9\.0\.0"):
        versions.require("ascend")


def test_the_manual_lists_exactly_the_tested_releases():
    section = (ROOT / "docs" / "engines.md").read_text().partition("### Versions")[2].partition("##")[0]
    tested = {version for row in versions.TESTED.values() for listed in row.values() for version in listed}
    assert set(re.findall(r"\d+\.\d+\.\w+", section)) == tested
