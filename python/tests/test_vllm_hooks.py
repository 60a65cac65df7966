import dataclasses

import pytest

import kvregistry.vllm
from kvregistry.plugins.hooks import Hooks, HooksDiffer, require
from kvregistry.vllm._hooks import UnsupportedVllm, is_tested, reading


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


def test_a_missing_field_of_the_configuration_is_named():
    with pytest.raises(UnsupportedVllm, match=r"9\.0: .* no attribute 'block_size'"), reading("9.0"):
        _ = Worker().block_size


def test_a_record_is_checked_by_its_fields():
    record = dataclasses.make_dataclass("Record", ["engine_id"])
    with pytest.raises(HooksDiffer, match=r"^Record\.block_lens is missing$"):
        require(record, Hooks(attributes=("engine_id", "block_lens")))


@pytest.mark.parametrize(
    ("version", "tested"), [("0.32.0", True), ("0.35.1+cpu", True), ("0.3.2", False), ("dev", False)]
)
def test_versions_are_known_by_their_minor_release(version, tested):
    assert is_tested(version) is tested


def test_another_connector_name_is_told_the_right_one():
    with pytest.raises(AttributeError, match="its connector is NixlConnector"):
        _ = kvregistry.vllm.KVRegistryConnector
