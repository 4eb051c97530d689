"""Work that is shared with a pool, in a process that may start no more threads."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpucache.base.threads import Scheduler, ThreadPool
from gpucache.errors import Fault
from gpucache.memory.carriers import in_parallel
from gpucache.transport.parts import move_in_parts
from tests.support.blocks import chain, contract_of
from tests.support.servers import eventually, status


def refuse(_):
    raise RuntimeError("can't start new thread")


@pytest.fixture
def last_thread(monkeypatch):
    """A pool whose one thread is busy, and a call that lets that thread empty the pool's queue."""

    def work_off_queue():
        is_free.set()
        pool.shutdown()

    is_free, pool = threading.Event(), ThreadPoolExecutor(2)
    pool.submit(is_free.wait)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(Scheduler, "workers", lambda *_: pool)
    yield ThreadPool(), work_off_queue
    work_off_queue()


def test_no_part_is_moved_by_a_worker_that_the_caller_does_not_wait_for(last_thread):
    (pool, work_off_queue), movers = last_thread, []

    def move(start, count):
        movers.append(threading.current_thread())
        if start == 0:
            work_off_queue()
        return count

    assert move_in_parts(3, lambda: 1, move, pool, 2) == (3, None)
    assert movers == [threading.current_thread()] * 3


def test_no_part_of_a_call_runs_twice(last_thread):
    (pool, work_off_queue), ran = last_thread, []
    pool.run([functools.partial(ran.append, part) for part in "ab"])
    work_off_queue()
    assert ran == ["a", "b"]


def test_a_load_with_no_thread_is_a_counted_miss_that_holds_nothing(server):
    contract, layer = contract_of(4096), np.ones((4, 4096), np.uint8)
    with server.connect(timeout=60) as client:
        pages, keys = client.cache(contract).register([layer], page_axis=0), chain(contract, 4)
        assert client.cache(contract).put(keys, list(layer)) == 4
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            assert pages.load(keys, range(4)).result() == 0
        assert client.stats.faults == {"busy": 1}
        assert pages.load(keys, range(4)).result() == 4
        eventually(lambda: not status(server)["leases"])


def test_a_copy_to_carriers_with_no_thread_is_a_fault_that_a_suspend_can_undo(last_thread):
    with pytest.raises(Fault, match="no thread"):
        in_parallel(print, [1])
