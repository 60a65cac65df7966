import pytest
from vllm_stand_ins import config

from kvregistry import Invalid
from kvregistry.plugins.vllm.nixl.records import settings as read


@pytest.mark.parametrize(
    ("given", "environ", "name"),
    [
        ({"name": "p"}, {}, "p"),
        ({"name": "p"}, {"KVREGISTRY_NAME": "handed-down"}, "handed-down"),
        ({"name": " p "}, {"KVREGISTRY_NAME": ""}, "p"),
        (None, {"KVREGISTRY_ENDPOINT": "http://192.0.2.10:8100"}, "192.0.2.10-8100"),
        ({"endpoint": "https://[2001:db8::1]"}, {}, "2001-db8-1-443"),
        ({"endpoint": "http://[::1]:8100"}, {}, "1-8100"),
    ],
)
def test_the_name_comes_from_the_environment_the_settings_or_the_endpoint(given, environ, name):
    assert read(config(given), environ).name == name


@pytest.mark.parametrize(
    ("engine", "name", "offset"),
    [
        ({}, "p", 0),
        ({"engine_id": "e_dp0"}, "p-dp0", 0),
        ({"engine_id": "e_dp5", "data_parallel_index": 5, "data_parallel_rank_local": 1}, "p-dp5", 5),
        (
            {
                "engine_id": "e_dp5",
                "data_parallel_index": 5,
                "data_parallel_rank_local": 1,
                "data_parallel_hybrid_lb": True,
            },
            "p-dp5",
            1,
        ),
        ({"engine_id": "e_dp5", "data_parallel_index": 5, "data_parallel_external_lb": True}, "p-dp5", 0),
    ],
)
def test_a_dp_engine_has_its_own_name_and_the_offset_that_its_api_server_knows(engine, name, offset):
    settings = read(config({"name": "p"}, **engine), {})
    assert (settings.name, settings.dp_offset) == (name, offset)


@pytest.mark.parametrize(
    ("kv_role", "given", "role"),
    [
        ("kv_producer", None, "prefill"),
        ("kv_consumer", None, "decode"),
        ("kv_both", None, "both"),
        ("kv_both", "decode", "decode"),
    ],
)
def test_the_role_follows_kv_role_unless_given(kv_role, given, role):
    assert read(config({"name": "p", "role": given}, kv_role=kv_role), {}).role == role


@pytest.mark.parametrize(
    ("given", "extra", "message"),
    [
        (None, None, "no name: set KVREGISTRY_NAME"),
        ("p", None, "kvregistry is 'p': want an object"),
        ({"name": "a/b"}, None, "name is 'a/b'"),
        ({"name": 7}, None, "name is 7: want a string"),
        ({"name": "p", "ttl": 5}, None, "no 'ttl': want one of .*ttl_seconds"),
        ({"name": "p", "server": "x"}, None, "set KVREGISTRY_SERVER"),
        ({"name": "p", "ttl_seconds": "10"}, None, "ttl_seconds is '10'"),
        ({"name": "p", "ttl_seconds": 1}, None, "ttl_seconds is 1"),
        ({"name": "p", "role": "kv_producer"}, None, "want prefill, decode or both"),
        ({"name": "p", "labels": {"rack": 4}}, None, "labels.rack is 4"),
        ({"name": "p", "labels": ["a"]}, None, "want an object of strings"),
        ({"name": "p", "fabric": 4}, None, "fabric is 4"),
        ({"name": "p", "probe_endpoint": "false"}, None, "want true or false"),
        ({"endpoint": "192.0.2.10:8100"}, None, "want a URL"),
        ({"endpoint": "http://192.0.2.10:99999"}, None, "out of range"),
        ({"endpoint": "http://0.0.0.0:8100"}, None, "wildcard"),
        ({"endpoint": "http://me:secret@192.0.2.10"}, None, "^(?!.*secret).*credentials"),
        ({"name": "p"}, {"kv_registry": {}}, "'kv_registry': the settings go in one object"),
    ],
)
def test_a_wrong_setting_is_named(given, extra, message):
    with pytest.raises(Invalid, match=message):
        read(config(given, extra=extra), {})


def test_the_agents_labels_and_fabric_win():
    engine = config({"name": "p", "labels": {"zone": "a", "rack": "4"}, "fabric": "ib-1"})
    assert read(engine, {"KVREGISTRY_LABELS": ""}).fabric == "ib-1"
    settings = read(engine, {"KVREGISTRY_LABELS": '{"zone": "b", "job": "7"}', "KVREGISTRY_FABRIC": "ib-2"})
    assert (settings.labels, settings.fabric) == ({"zone": "b", "rack": "4", "job": "7"}, "ib-2")


@pytest.mark.parametrize("text", ["zone=a", '["a"]', '{"rack": 4}'])
def test_wrong_labels_in_the_environment_are_named(text):
    with pytest.raises(Invalid, match=r"KVREGISTRY_LABELS.*want"):
        read(config({"name": "p"}), {"KVREGISTRY_LABELS": text})


@pytest.mark.parametrize(
    ("base", "endpoint", "probe", "name"),
    [
        ("http://node:8100/", "http://node:8102/", ("node", 8102), "node-8100-dp6"),
        ("https://[2001:db8::1]", "https://[2001:db8::1]:445", ("2001:db8::1", 445), "2001-db8-1-443-dp6"),
    ],
)
def test_a_dp_engine_with_a_port_of_its_own_is_named_after_the_base_port(monkeypatch, base, endpoint, probe, name):
    engine = config({"endpoint": base}, engine_id="e_dp6", data_parallel_index=6, data_parallel_external_lb=True)
    monkeypatch.setattr("kvregistry.plugins.vllm.config._port_offset", lambda parallel: 2)
    settings = read(engine, {})
    assert (settings.endpoint, settings.probe, settings.name) == (endpoint, probe, name)
