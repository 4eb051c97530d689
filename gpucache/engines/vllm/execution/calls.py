"""What the scheduler has each worker do between two steps, through vLLM's `collective_rpc`.

The model runner's thread runs these. The first argument of each is vLLM's worker, and the second
is the connector's options, which tell it from another gpucache connector in that worker.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from gpucache.engines.vllm.execution.worker import ConnectorWorker, connector_workers
from gpucache.engines.vllm.identity.weights import RankWeights, weights_of
from gpucache.engines.vllm.messages import Save

_log = logging.getLogger("gpucache")


def name_weights(
    worker: Any, options: Mapping[str, Any], at_start: bool
) -> tuple[RankWeights | None, set[int]]:
    """Returns the weights if they can be read now, and the ids of the replaced adapters."""
    replaced = {each for own in _connectors(worker, options) for each in own.take_updates()}
    try:
        return weights_of(worker, at_start=at_start), replaced
    except (ValueError, RuntimeError) as error:  # The second includes a GPU that is out of memory.
        _log.warning("gpucache: cannot read vLLM's weights: %.300s", error)
        return None, replaced


def start_saves(worker: Any, options: Mapping[str, Any], saves: list[Save]) -> None:
    for own in _connectors(worker, options):
        own.save(saves)


def end_saves(worker: Any, options: Mapping[str, Any], saves: list[Save]) -> None:
    """Starts these saves too. When it returns, no save reads the engine's pages."""
    for own in _connectors(worker, options):
        own.save(saves)
        own.end_saves()


def _connectors(worker: Any, options: Mapping[str, Any]) -> Iterator[ConnectorWorker]:
    for each in connector_workers:
        # `MultiConnector` gives each of its connectors a shallow copy of the config.
        is_here = each.config.parallel_config is worker.vllm_config.parallel_config
        if is_here and each.config.kv_transfer_config.kv_connector_extra_config == options:
            yield each
