"""The plug-in that gives the connector its short name."""

import ast
import dataclasses
import json
import sys
import tomllib
from pathlib import Path

import pytest
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.engine.arg_utils import get_kwargs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from gpucache.engines.vllm import GpucacheConnector, plugin

ROOT = Path(__file__).resolve().parents[3]
LONG = {
    "kv_connector": "GpucacheConnector",
    "kv_connector_module_path": "gpucache.engines.vllm",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr(KVConnectorFactory, "_registry", dict(KVConnectorFactory._registry))
    for each in (KVTransferConfig, VllmConfig):
        monkeypatch.setattr(each, "__post_init__", each.__post_init__)
    plugin.register.cache_clear()
    plugin.register()
    plugin.register()


def parsed(*flags):
    parser = FlexibleArgumentParser()
    parser.add_argument("--kv-transfer-config", **get_kwargs(VllmConfig)["kv_transfer_config"])
    config = parser.parse_args(list(flags)).kv_transfer_config
    return dataclasses.asdict(config) | {"engine_id": None}


def test_the_short_flag_means_the_long_one():
    short = parsed("--kv-transfer-config.kv_connector", "gpucache")
    assert short == parsed("--kv-transfer-config", json.dumps(LONG))


def test_the_short_name_takes_a_role_and_options():
    found = parsed(
        "--kv-transfer-config.kv_connector=gpucache",
        "--kv-transfer-config.kv_role=kv_producer",
        "--kv-transfer-config.kv_connector_extra_config.namespace=ours",
    )
    assert found["kv_role"] == "kv_producer"
    assert found["kv_connector_extra_config"] == {"namespace": "ours"}


def test_other_connectors_keep_vllms_defaults():
    other = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
    assert (other.kv_load_failure_policy, other.kv_connector_module_path) == ("fail", None)
    with pytest.raises(ValueError, match="specify kv_role"):
        KVTransferConfig(kv_connector="NixlConnector")


def test_a_child_may_have_the_short_name_and_leaves_its_parents_policy_alone():
    children = {"connectors": [{"kv_connector": "gpucache"}]}
    parent = KVTransferConfig(
        "MultiConnector", kv_role="kv_both", kv_connector_extra_config=children
    )
    assert parent.kv_connector_extra_config["connectors"] == [LONG]
    assert parent.kv_load_failure_policy == "fail"


def test_multi_connector_finds_the_class_of_our_statistics():
    stats = MultiConnector.build_kv_connector_stats({"GpucacheConnector": {"declined_hits": 1}})
    assert stats.data["GpucacheConnector"].data == {"declined_hits": 1}


def test_a_config_from_before_the_plug_in_loaded_finds_the_connector(monkeypatch):
    monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", True)
    config = KVTransferConfig(kv_role="kv_both")
    config.kv_connector = "gpucache"
    VllmConfig(kv_transfer_config=config)
    assert KVConnectorFactory.get_connector_class(config) is GpucacheConnector
    assert config.kv_load_failure_policy == "recompute"


def test_the_class_name_needs_no_module_and_keeps_a_stated_policy():
    config = KVTransferConfig(kv_connector="GpucacheConnector", kv_load_failure_policy="fail")
    assert KVConnectorFactory.get_connector_class(config) is GpucacheConnector
    assert config.kv_load_failure_policy == "fail"


def test_vllms_connectors_are_imported_only_for_a_config_that_names_ours(monkeypatch):
    monkeypatch.setitem(sys.modules, plugin._FACTORY, None)  # An import of it now raises.
    KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
    with pytest.raises(ImportError):
        KVTransferConfig(kv_connector="gpucache")


def test_the_entry_point_names_the_plug_in_which_imports_none_of_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (entry,) = project["project"]["entry-points"]["vllm.general_plugins"].values()
    module, function = entry.split(":")
    copies = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert copies[str(Path(plugin.__file__).resolve().relative_to(ROOT))] == f"{module}.py"
    assert getattr(plugin, function) is plugin.register
    nodes = ast.walk(ast.parse(Path(plugin.__file__).read_text()))
    imports = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    assert [each for each in imports if "gpucache" in each] == []
