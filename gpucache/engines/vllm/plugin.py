"""Teaches vLLM the connector's short name. Every vLLM process runs it once, as it starts.

That includes engines that do not use gpucache. So the wheel holds this file as the top-level module
`gpucache_vllm_plugin`, which vLLM imports without the package, and it imports nothing else until a
config names the connector.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

_SHORT_NAME, _MODULE, _CLASS = "gpucache", "gpucache.engines.vllm", "GpucacheConnector"
_FACTORY = "vllm.distributed.kv_transfer.kv_connector.factory"


@functools.cache
def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    from vllm.config import KVTransferConfig, VllmConfig

    # vLLM has no hook for a connector's defaults, and refuses a config without a role at once.
    _complete_first(KVTransferConfig, lambda transfer: transfer)
    # A program may have made its KVTransferConfig before vLLM loaded any plug-in.
    _complete_first(VllmConfig, lambda config: config.kv_transfer_config)
    if _FACTORY in sys.modules:  # This process may get a finished config from another one.
        _register_class()


def _complete_first(config_class: Any, transfer_of: Callable[[Any], Any]) -> None:
    validate = config_class.__post_init__

    @functools.wraps(validate)
    def complete_and_validate(config: Any) -> None:
        if transfer := transfer_of(config):
            _complete(vars(transfer))
        validate(config)

    config_class.__post_init__ = complete_and_validate


def _complete(fields: dict[str, Any]) -> None:
    """Turns a short flag into the long one, which a process without this plug-in can read."""
    name, module = fields.get("kv_connector"), fields.get("kv_connector_module_path") or _MODULE
    if name == "MultiConnector":
        # The parent's failure policy is left alone, because it governs the other children too.
        for child in fields.get("kv_connector_extra_config", {}).get("connectors", ()):
            _complete(child)
    elif name in (_SHORT_NAME, _CLASS) and module == _MODULE:
        fields.update(kv_connector=_CLASS, kv_connector_module_path=_MODULE)
        fields["kv_role"] = fields.get("kv_role") or "kv_both"
        if name == _SHORT_NAME:
            fields["kv_load_failure_policy"] = "recompute"
        _register_class()


def _register_class() -> None:
    """`MultiConnector` finds the class of a child's statistics only among the registered ones."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with contextlib.suppress(ValueError):  # It is registered already.
        KVConnectorFactory.register_connector(_CLASS, _MODULE, _CLASS)
