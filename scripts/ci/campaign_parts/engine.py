"""A client process. It takes orders on stdin, tells its news on stdout, and ends with stdin.

The main thread makes the calls. One thread reads orders, and one watches the call under way.
"""

import contextlib
import faulthandler
import queue
import random
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec

import gpucache
from campaign_parts.records import TIMEOUT_S, News, Role, Span
from campaign_parts.workload import SHAPES, Workload, Wrong

_MEAN_PAUSE_S = 0.75
_SPRINT_S = 0.12
_WATCH_EVERY_S = 0.5
_TRAFFIC = (
    "payload_bytes_sent", "payload_bytes_received", "shared_bytes_written", "shared_bytes_read",
)  # fmt: skip


class Engine:
    def __init__(self, client: gpucache.Client, role: Role, tell: Callable[[News], None]) -> None:
        self._client, self._tell = client, tell
        self._rng = random.Random(role.seed)
        self._counts: Counter[str] = Counter()
        self._told: Counter[str] = Counter()
        self._under_way: tuple[str, float] | None = None
        self._workloads = [
            Workload(client, role.tenant, shape, self._rng, self.timed, self._count)
            for shape in SHAPES
        ]

    def obey(self, orders: queue.SimpleQueue[str]) -> None:
        order = "work"
        while order != "end":
            pause_s: float | None = self._rng.expovariate(1 / _MEAN_PAUSE_S)
            if order == "rest":
                pause_s = None if self._come_to_rest() else _MEAN_PAUSE_S
            elif order == "sprint":  # so that the fault which follows finds a transfer under way
                until, order = time.monotonic() + _SPRINT_S, "work"
                while time.monotonic() < until:
                    with self.reporting():
                        self._workloads[-1].step()
            else:
                with self.reporting():
                    self._rng.choices(self._workloads, (3, 3, 1))[0].step()
            with contextlib.suppress(queue.Empty):
                order = orders.get(timeout=pause_s)

    def watch(self) -> None:
        """A call that never returns must be heard of before its process is killed."""
        while True:
            time.sleep(_WATCH_EVERY_S)
            now = time.monotonic()
            if (call := self._under_way) and now - call[1] > TIMEOUT_S + _WATCH_EVERY_S:
                self._tell(News(slow=Span(*call, now)))
                faulthandler.dump_traceback()

    @contextlib.contextmanager
    def timed(self, call: str) -> Iterator[None]:
        began = time.monotonic()
        self._under_way = call, began
        try:
            yield
        finally:
            self._under_way = None
            self._count(f"{call}_calls", 1)
            if (ended := time.monotonic()) - began > TIMEOUT_S:
                self._tell(News(slow=Span(call, began, ended)))

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except Wrong as wrong:
            self._tell(News(wrong=str(wrong)))
        except Exception as error:  # noqa: BLE001 - any at all fails the campaign
            traceback.print_exc()
            self._tell(News(error=repr(error)))
        stats = self._client.stats
        totals = self._counts + Counter({name: getattr(stats, name) for name in _TRAFFIC})
        totals.update({f"fault_{cause}": count for cause, count in stats.faults.items()})
        self._tell(News(counts=totals - self._told))
        self._told = totals

    def _come_to_rest(self) -> bool:
        recovered = False
        with self.reporting():
            recovered = self._workloads[0].reaches_every_shard()
        if recovered:
            self._tell(News(at_rest=True))
        return recovered

    def _count(self, name: str, amount: int) -> None:
        self._counts[name] += amount


def main() -> None:
    role = msgspec.json.decode(sys.argv[1], type=Role)
    orders: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read_orders() -> None:
        for line in sys.stdin:
            orders.put(line.strip())
        orders.put("end")

    def tell(news: News) -> None:
        sys.stdout.buffer.write(msgspec.json.encode(news) + b"\n")
        sys.stdout.buffer.flush()

    with gpucache.connect(
        role.snapshot,
        role.credentials,
        timeout=TIMEOUT_S,
        data_path=role.data_path,
        retry_mutations=role.retry_mutations,
    ) as client:
        engine = Engine(client, role, tell)
        for job in (read_orders, engine.watch):
            threading.Thread(target=job, daemon=True).start()
        engine.obey(orders)


if __name__ == "__main__":
    main()
