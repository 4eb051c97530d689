"""The counts that vLLM logs as `KV Transfer metrics`. vLLM sums them in its API server."""

from dataclasses import dataclass
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorStats


@dataclass
class ConnectorStats(KVConnectorStats):  # type: ignore[misc]
    """Counts since the last log line, by name. One thread at a time uses it."""

    def reset(self) -> None:
        self.data.clear()

    def aggregate(self, other: KVConnectorStats) -> Self:
        for name, count in other.data.items():
            self.data[name] = self.data.get(name, 0) + count
        return self

    def reduce(self) -> dict[str, int]:
        return dict(self.data)

    def is_empty(self) -> bool:
        return not self.data
