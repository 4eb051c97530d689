"""The KV connector for vLLM, which `--kv-transfer-config` names.

vLLM makes one `GpucacheConnector` (connector.py) in its scheduler and one in each worker. The
connector hands each hook to `scheduling`, which plans each step, or to `execution`, which runs the
transfers. The two exchange the records of messages.py through vLLM, and each has a client of its
own (options.py).

`startup` refuses the engines that cannot be served, and `identity` says which engines may share
blocks. pages.py views vLLM's tensors as pages. wait_budget.py bounds the engine's waits, and
stats.py carries figures to its log and metrics. plugin.py gives the connector its short name.
`routers` has what a router needs to find an engine's blocks.
"""

from typing import TYPE_CHECKING

from gpucache.base.exports import lazy_exports

if TYPE_CHECKING:
    from gpucache.engines.vllm.connector import GpucacheConnector
    from gpucache.engines.vllm.routers.keys import EngineKeys
else:
    __getattr__ = lazy_exports(__name__, EngineKeys="routers.keys", GpucacheConnector="connector")

__all__ = ["EngineKeys", "GpucacheConnector"]
