"""When a keeper replaces its process. The process is a stand-in, and the clock is simulated."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import trio
from trio.testing import MockClock

from gpucache.server.error_counts import ErrorCounts
from gpucache.server.peers import nixl_keeper
from gpucache.transport.rdma.regions import Regions


class Process:
    """Answers each order at once, unless it is `silent`."""

    why_ended = "it has ended"

    def __init__(self, *_):
        self.is_alive, self.has_crashed, self.silent = True, False, False
        self.ended, self.given = Future(), set()

    def register(self, segment):
        self.given.add(segment)
        return self.drop(segment)

    def drop(self, segment):
        answer = Future()
        if not self.silent:
            answer.set_result(None)
        return answer

    def was_given(self, segment):
        return segment in self.given

    def kill(self):
        self.is_alive = False
        self.ended.set_result(None)


@pytest.fixture
def run_beside_a_keeper(monkeypatch):
    monkeypatch.setattr(nixl_keeper, "NixlProcess", Process)

    async def main(act):
        keeper = nixl_keeper.NixlKeeper("serving", {}, Regions(), ErrorCounts())
        keeper.spawn()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keeper.run)
            await until_ready(keeper)
            await act(keeper)
            nursery.cancel_scope.cancel()

    return lambda act: trio.run(main, act, clock=MockClock(autojump_threshold=0))


async def until_ready(keeper):
    began_at = trio.current_time()
    while not keeper.ready():  # noqa: ASYNC110
        await trio.sleep(0.01)
    return round(trio.current_time() - began_at, 1)


@pytest.mark.parametrize(("crashes", "pauses_s"), [(True, [0.2, 0.4, 0.8]), (False, [0.1] * 3)])
def test_only_a_crash_lengthens_the_pause_before_a_restart(run_beside_a_keeper, crashes, pauses_s):
    async def end_three(keeper):
        for pause_s in pauses_s:
            keeper.process.has_crashed = crashes
            keeper.kill()
            assert await until_ready(keeper) == pause_s

    run_beside_a_keeper(end_three)


@pytest.mark.parametrize("was_given", [True, False])
def test_a_silent_process_is_ended_only_for_a_segment_that_it_has(run_beside_a_keeper, was_given):
    async def retire(keeper):
        process = keeper.process
        if was_given:
            process.register(7)
        process.silent = True
        await keeper.drop(SimpleNamespace(id=7), timeout_s=1)
        assert process.is_alive != was_given

    run_beside_a_keeper(retire)
