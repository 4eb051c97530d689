"""The KV connector for vLLM, which `--kv-transfer-config` names.

vLLM makes one `GpucacheConnector` (connector.py) in its scheduler and one in each worker. The
connector hands each hook to scheduler.py, which plans each step, or to worker.py, which runs the
transfers. The two exchange the records of messages.py through vLLM, and each has a client of its
own (options.py).

At start-up, support.py refuses the engines that cannot be served. A worker then views its KV
tensors as pages (pages.py) and derives a contract for each cache group (contract.py).

While the engine serves, request_state.py derives each request's keys, and loads.py and saves.py
fill in the plan. groups.py says which blocks make a hit, and costs.py how much of it pays, from the
times of loads and of steps (step_timer.py). wait_budget.py bounds the engine's waits, and stats.py
carries counts to its log. lora.py and weights.py notice changes of weights that vLLM's block hashes
do not reflect.
"""

from typing import TYPE_CHECKING

from gpucache.base.exports import lazy_exports

if TYPE_CHECKING:
    from gpucache.engines.vllm.connector import GpucacheConnector
else:
    __getattr__ = lazy_exports(__name__, GpucacheConnector="connector")

__all__ = ["GpucacheConnector"]
