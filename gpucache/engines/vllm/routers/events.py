"""Tells routers what the node's server holds, among vLLM's own KV events.

The server knows no tokens, so the scheduler's thread hands over each request that ends. A thread of
this module does the rest, and publishes by itself, since an idle engine runs no step.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, KVEventBatch

from gpucache import Client, EngineBlockContract, Error
from gpucache.engines.vllm.routers.blocks import Blocks, BlockShape
from gpucache.engines.vllm.routers.chains import Chains, Change

POLL_S, _PAUSE_AFTER_ERROR_S = 0.1, 10.0
MAX_BLOCKS, MAX_TOKENS = 1 << 18, 1 << 24  # that are remembered
MAX_WAITING_REQUESTS = 1024
_BATCH_TOKENS = 1 << 16  # A batch ends with the event that passes this.
_log = logging.getLogger("gpucache")


class KvEvents:
    """The thread that publishes, and what waits for it. The scheduler's thread calls it.

    No call waits. While the server does not answer, its blocks are told as removed. If the thread
    fails, the engine goes on without these events.
    """

    def __init__(
        self,
        client: Client,
        contracts: Sequence[EngineBlockContract],
        shape: BlockShape,
        publish: Callable[[Any], None],
    ) -> None:
        self._watch = client.watch(contracts)
        self._shape = shape
        self._publish = publish
        self._most_blocks = min(MAX_BLOCKS, MAX_TOKENS // shape.block_tokens)
        self._chains: Chains[Blocks] = Chains()
        self._chains_weights: bytes | None = None
        # The scheduler's thread writes the following, and the other thread reads them.
        self.weights: bytes | None = None
        self._ended: deque[tuple[Any, list[bytes], bytes]] = deque(maxlen=MAX_WAITING_REQUESTS)
        self._was_cleared = threading.Event()
        self._is_closed = threading.Event()
        threading.Thread(target=self._run, name="gpucache-events", daemon=True).start()

    def on_finished(self, request: Any, keys: list[bytes]) -> None:
        """`keys` are those of its whole blocks, under the present `weights`."""
        if keys and self.weights is not None and request.prompt_embeds is None:
            self._ended.append((request, keys, self.weights))

    def on_publish(self, usual: Callable[[Any], None], batch: Any) -> None:
        """Publishes vLLM's own events. A reset of its cache makes a router drop ours too."""
        usual(batch)
        if any(isinstance(each, AllBlocksCleared) for each in batch.events):
            self._was_cleared.set()

    def close(self) -> None:
        self._is_closed.set()

    def _run(self) -> None:
        pause_s = POLL_S
        try:
            while not self._is_closed.wait(pause_s):
                try:
                    self._catch_up()
                    pause_s = POLL_S
                except Error as error:
                    if pause_s == POLL_S:
                        _log.warning("gpucache: cannot send KV events for now: %s", error)
                    self._forget(down_to=0)
                    pause_s = _PAUSE_AFTER_ERROR_S
        except Exception:  # noqa: BLE001 - It is logged.
            # vLLM closes its publisher before its connector.
            if not self._is_closed.wait(_PAUSE_AFTER_ERROR_S):
                _log.exception("gpucache: sends no more KV events")

    def _catch_up(self) -> None:
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        # vLLM's hashes do not name the weights, so a router must forget the earlier ones' blocks.
        if (present := self.weights) != self._chains_weights:
            self._chains_weights = present
            self._forget(down_to=0)
        for request, keys, weights in ended:
            if weights == present:
                self._remember(request, keys[: self._most_blocks])
        if self._was_cleared.is_set():
            self._was_cleared.clear()
            self._tell(self._chains.retell())
        self._tell(self._chains.update(self._watch.poll()))

    def _remember(self, request: Any, keys: list[bytes]) -> None:
        if (known := self._chains.count_known(keys)) == len(keys):
            self._chains.use(keys[-1])
            return
        self._chains.add(keys, Blocks.of(request, self._shape, known, len(keys)))
        self._watch.add(keys[known:])
        self._forget(down_to=self._most_blocks)

    def _forget(self, *, down_to: int) -> None:
        changes = []
        while len(self._chains) > down_to:
            run = self._chains.forget_oldest()
            self._watch.discard(run.keys)
            if run.told:
                changes.append((run, run.told, 0))
        self._tell(changes)

    def _tell(self, changes: Iterable[Change[Blocks]]) -> None:
        events, tokens = [], 0
        for run, before, now in changes:
            blocks = run.content
            events.append(
                blocks.stored(before, now) if now > before else blocks.removed(now, before)
            )
            tokens += abs(now - before) * self._shape.block_tokens
            if tokens >= _BATCH_TOKENS:
                self._publish(KVEventBatch(time.time(), events))
                events, tokens = [], 0
        if events:
            self._publish(KVEventBatch(time.time(), events))
