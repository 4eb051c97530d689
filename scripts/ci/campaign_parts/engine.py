"""A client process. It reads commands on stdin, writes reports on stdout, and ends with stdin.

The main thread makes the calls. One thread reads the commands, and another watches for a call that
does not return.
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
from campaign_parts.records import DAMAGED_TENANT, TIMEOUT_S, ClientConfig, Report, Span
from campaign_parts.workload import SHAPES, Workload, WrongResult

_MEAN_PAUSE_S = 0.75
_BURST_S = 0.12
_WATCH_EVERY_S = 0.5
_TRAFFIC = (
    "payload_bytes_sent", "payload_bytes_received", "shared_bytes_written", "shared_bytes_read",
    "packed_blocks", "overflowed_blocks", "damaged_blocks",
)  # fmt: skip


class Engine:
    """Makes paced calls as an inference engine would, and reports every outcome through `send`.

    The main thread calls `run`, and a second thread calls `watch`. A wrong result or an exception
    is reported, and the calls go on.
    """

    def __init__(
        self, client: gpucache.Client, config: ClientConfig, send: Callable[[Report], None]
    ) -> None:
        self._client, self._send, self._tenant = client, send, config.tenant
        self._rng = random.Random(config.seed)
        self._counts: Counter[str] = Counter()
        self._reported: Counter[str] = Counter()
        self._under_way: tuple[str, float] | None = None
        self._workloads = [
            Workload(client, config.tenant, shape, self._rng, self.timed, self._count)
            for shape in SHAPES
        ]

    def run(self, commands: queue.SimpleQueue[str]) -> None:
        """Follows the commands `work`, `burst` and `rest` until `end` comes."""
        command = "work"
        while command != "end":
            pause_s: float | None = self._rng.expovariate(1 / _MEAN_PAUSE_S)
            if command == "rest":
                pause_s = None if self._come_to_rest() else _MEAN_PAUSE_S
            elif command == "burst":
                # Calls without pauses let the fault that follows find a transfer under way.
                until, command = time.monotonic() + _BURST_S, "work"
                while time.monotonic() < until:
                    with self.reporting():
                        self._workloads[-1].step()
            else:
                with self.reporting():
                    self._rng.choices(self._workloads, (3, 3, 1))[0].step()
            with contextlib.suppress(queue.Empty):
                command = commands.get(timeout=pause_s)

    def watch(self) -> None:
        """Reports a call that is overdue, since its process may be killed before it returns."""
        while True:
            time.sleep(_WATCH_EVERY_S)
            now = time.monotonic()
            if (call := self._under_way) and now - call[1] > TIMEOUT_S + _WATCH_EVERY_S:
                self._send(Report(slow=Span(*call, now)))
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
                self._send(Report(slow=Span(call, began, ended)))

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Reports what its block raised, and the counts that have grown since the last report."""
        try:
            yield
        except WrongResult as wrong:
            self._send(Report(wrong=str(wrong)))
        except Exception as error:  # noqa: BLE001 - Any exception fails the campaign.
            traceback.print_exc()
            self._send(Report(error=repr(error)))
        stats = self._client.stats
        totals = self._counts + Counter({name: getattr(stats, name) for name in _TRAFFIC})
        totals.update({f"fault_{cause}": count for cause, count in stats.faults.items()})
        if (totals - self._reported)["damaged_blocks"] and self._tenant != DAMAGED_TENANT:
            self._send(Report(wrong="a block that nobody damaged failed its checksum"))
        self._send(Report(counts=totals - self._reported))
        self._reported = totals

    def _come_to_rest(self) -> bool:
        recovered = False
        with self.reporting():
            recovered = self._workloads[0].reaches_every_shard()
        if recovered:
            self._send(Report(at_rest=True))
        return recovered

    def _count(self, name: str, amount: int) -> None:
        self._counts[name] += amount


def main() -> None:
    config = msgspec.json.decode(sys.argv[1], type=ClientConfig)
    commands: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read_commands() -> None:
        for line in sys.stdin:
            commands.put(line.strip())
        commands.put("end")

    def send(report: Report) -> None:
        sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
        sys.stdout.buffer.flush()

    with gpucache.connect(
        config.snapshot,
        config.credentials,
        timeout=TIMEOUT_S,
        data_path=config.data_path,
        local=config.local,
        retry_mutations=config.retry_mutations,
    ) as client:
        engine = Engine(client, config, send)
        for job in (read_commands, engine.watch):
            threading.Thread(target=job, daemon=True).start()
        engine.run(commands)


if __name__ == "__main__":
    main()
