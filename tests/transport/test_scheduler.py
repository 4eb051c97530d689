"""Work that is shared with a pool, in a process that may start no more threads."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpucache.routing.crew import Crew
from gpucache.transport.deadline import Deadline
from gpucache.transport.parts import move_in_parts
from gpucache.transport.scheduler import Scheduler


@pytest.fixture
def last_thread(monkeypatch):
    """A pool whose one thread is busy, and a call that lets that thread empty the pool's queue."""

    def refuse(_):
        raise RuntimeError("can't start new thread")

    def work_off_queue():
        is_free.set()
        pool.shutdown()

    is_free, pool = threading.Event(), ThreadPoolExecutor(2)
    pool.submit(is_free.wait)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    yield pool, work_off_queue
    work_off_queue()


def test_no_part_is_moved_by_a_helper_that_the_caller_does_not_wait_for(last_thread):
    (pool, work_off_queue), movers = last_thread, []

    def move(start, count):
        movers.append(threading.current_thread())
        if start == 0:
            work_off_queue()
        return count

    assert move_in_parts(range(3), move, pool, 2, Deadline.after(30)) == (3, None)
    assert movers == [threading.current_thread()] * 3


def test_no_leg_of_a_call_runs_twice(last_thread, monkeypatch):
    (pool, work_off_queue), ran = last_thread, []
    monkeypatch.setattr(Scheduler, "workers", lambda *_: pool)
    Crew(Scheduler()).run([functools.partial(ran.append, leg) for leg in "ab"])
    work_off_queue()
    assert ran == ["a", "b"]
