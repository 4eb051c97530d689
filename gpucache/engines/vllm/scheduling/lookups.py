"""Asks the server about requests' keys. It runs on the thread of vLLM's scheduler.

Sending a lookup costs the engine far more than its keys do. So a step's first arrival is asked
about at once, and those that follow it are asked about together.
"""

import itertools
import time
from collections.abc import Callable, Sequence

from gpucache import Client, Error, Source
from gpucache.engines.vllm.options import count_error
from gpucache.engines.vllm.scheduling.fallback import Fallback
from gpucache.engines.vllm.scheduling.request_state import Lookup, Query, Requests, RequestState
from gpucache.engines.vllm.wait_budget import WaitBudget

LOOKUP_WAIT_S = 0.005  # A step waits this long in all for new lookups, rather than skip requests.
MAX_EARLY_LOOKUPS = 256  # Requests further back in the queue are looked up at their turn.
_MOST_GATHERED, _MOST_GATHERED_BLOCKS = 32, 2048
# A lookup waits for its slowest shard, so this many arrivals are asked about one by one after an
# answer that is late.
_LONE_IF_LATE, _LATE_S = 1024, 0.25
# A server starts to fetch only a lookup's first chain, so this many are after an answer that names
# a slower source than the shared path.
_LONE_IF_REMOTE = 64


class Lookups:
    """The requests that were looked up before their turn, or are about to be.

    The scheduler's thread calls it. A lookup that cannot be sent is counted, and leaves its
    requests with none. `loadable_tokens` says how much of a request to ask about.
    """

    def __init__(
        self, client: Client, requests: Requests, loadable_tokens: Callable[[RequestState], int]
    ) -> None:
        self.fallback = Fallback()
        self._client = client
        self._requests = requests
        self._loadable_tokens = loadable_tokens
        self._early: set[str] = set()
        self._gathered: dict[str, RequestState] = {}
        self._gathered_tokens = 0
        self._has_asked = False  # in this step
        self._lone_arrivals = 0
        self._waits = WaitBudget(4 * LOOKUP_WAIT_S)
        self._step_waited_s = 0.0

    def on_arrival(self, state: RequestState) -> None:
        """Has the request looked up, so that the answer is there at its turn."""
        if len(self._early) >= MAX_EARLY_LOOKUPS or not (tokens := self._loadable_tokens(state)):
            return
        self._early.add(state.request.request_id)
        self._gathered[state.request.request_id] = state
        self._gathered_tokens += tokens
        self._lone_arrivals = max(0, self._lone_arrivals - 1)
        if (
            not self._has_asked
            or self._lone_arrivals
            or len(self._gathered) >= _MOST_GATHERED
            or self._gathered_tokens >= _MOST_GATHERED_BLOCKS * self._requests.unit_tokens
        ):
            self.ask_gathered()

    def ask_gathered(self) -> None:
        if self._gathered:
            states, self._gathered, self._gathered_tokens = self._gathered.values(), {}, 0
            self._has_asked = True
            self.ask([each for each in states if self._loadable_tokens(each)])

    def ask(self, states: Sequence[RequestState]) -> None:
        """Gives each of these requests a new lookup."""
        weights, now = self._requests.weights, time.monotonic()
        for state in states:
            state.lookup = None
        try:
            queries = self._queries(states, is_released=False)
            older = [each for each in states if self.fallback.should_ask(each.request, weights)]
            older_queries = self._queries(older, is_released=True)
        except Error as error:
            count_error(self._client, error)
            return
        for state, query in zip(states, queries, strict=True):
            state.lookup = Lookup([query], now)
        for state, query in zip(older, older_queries, strict=True):
            assert state.lookup is not None
            state.lookup.queries.append(query)

    def is_answered(self, lookup: Lookup) -> bool:
        """Waits a moment for a young lookup. Waits that are in vain are also rationed over time."""
        for answer in (each for query in lookup.queries for each in query.answers):
            if not answer.done():
                now = time.monotonic()
                if now > lookup.asked_at + _LATE_S:
                    self._lone_arrivals = _LONE_IF_LATE
                wait_s = LOOKUP_WAIT_S - max(now - lookup.asked_at, self._step_waited_s)
                wait_s = max(0.0, min(wait_s, self._waits.left_s(now)))
                try:
                    answer.exception(wait_s)
                except TimeoutError:
                    self._waits.spend(wait_s)
                    return False
                finally:
                    self._step_waited_s += time.monotonic() - now
        return True

    def read(self, query: Query) -> list[bytes]:
        """For each cache group, the `Source` of each key. The query must have been answered."""
        places = zip(query.answers, query.starts, query.keys, strict=True)
        found = [answer.result()[start : start + len(keys)] for answer, start, keys in places]
        if any(Source.TCP in each or Source.COLD in each for each in found):
            self._lone_arrivals = max(self._lone_arrivals, _LONE_IF_REMOTE)
        return found

    def next_step(self) -> None:
        self.ask_gathered()
        self._has_asked, self._step_waited_s = False, 0.0

    def forget(self, request_id: str) -> None:
        """Call this when the request has been admitted, or has ended."""
        self._early.discard(request_id)
        self._gathered.pop(request_id, None)

    def _queries(self, states: Sequence[RequestState], *, is_released: bool) -> list[Query]:
        """Asks about each key, since a window or a state can hit without its prefix."""
        if not states:
            return []
        released = self.fallback.groups if is_released else ()
        is_probe, unit = is_released and self.fallback.probes, self._requests.unit_tokens
        keys = [
            self._requests.keys(each, unit if is_probe else self._loadable_tokens(each), released)
            for each in states
        ]
        answers, starts = [], []
        for group in released or self._requests.groups:
            chains = [each[group.index] for each in keys]
            joined = list(itertools.chain.from_iterable(chains))
            answers.append(self._client.locate_async(group.contracts, joined))
            starts.append(list(itertools.accumulate(map(len, chains), initial=0)))
        return [
            Query(own, answers, [each[n] for each in starts], is_released, is_probe)
            for n, own in enumerate(keys)
        ]
