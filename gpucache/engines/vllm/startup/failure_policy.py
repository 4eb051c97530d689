"""Refuses an engine that would fail a request for a failed load. Each vLLM process runs it."""

import inspect
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from gpucache import ConfigError


def check_failure_policy(transfer: Any) -> None:
    """`transfer` is the connector's own `kv_transfer_config`. Call this from its `__init__`."""
    obeyed = _outermost_transfer_config() or transfer
    if transfer.is_kv_consumer and obeyed.kv_load_failure_policy != "recompute":
        where = "--kv-transfer-config"
        if obeyed is not transfer:
            where += f', beside "{obeyed.kv_connector}", since a child\'s policy does not count'
        raise ConfigError(
            "vLLM would fail a request whose blocks were evicted before they loaded; add "
            f'"kv_load_failure_policy": "recompute" to {where}'
        )


def is_beside_others(transfer: Any) -> bool:
    """Whether the connector is a `MultiConnector`'s child. Call this from its `__init__`."""
    return (_outermost_transfer_config() or transfer) is not transfer


def _outermost_transfer_config() -> Any:
    """The settings of the outermost connector that is being made, which are those that vLLM obeys.

    `MultiConnector` gives its children nothing that leads to it, so only the call stack tells.
    """
    found, frame = None, inspect.currentframe()
    while frame := frame and frame.f_back:
        maker = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(maker, KVConnectorBase_V1):
            found = maker._kv_transfer_config
    return found
