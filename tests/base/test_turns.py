"""The order in which calls get a lane or a bounce buffer."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from gpucache.base.deadline import Deadline
from gpucache.base.turns import Turns
from gpucache.client.pages import bounce
from gpucache.errors import Cause, Fault
from tests.support.servers import eventually


def new_call():
    return Deadline.after(30).cancellable()


def waiting(turns):
    with turns._lock:
        return sum(map(len, turns._waiting.values()))


def order_of(turns, holding, waiters):
    """Queues the named context managers behind `holding`, and says how they were served."""
    served, threads = [], []

    def wait(name, turn):
        with turn:
            served.append(name)

    with holding:
        for each in waiters.items():
            threads.append(threading.Thread(target=wait, args=each))
            threads[-1].start()
            eventually(lambda: waiting(turns) == len(threads))
    for thread in threads:
        thread.join()
    return served


def test_calls_alternate_and_each_call_s_lowest_rank_goes_first():
    turns, long, short = Turns(1), new_call(), new_call()
    waiters = {rank: turns.taken(long, rank) for rank in (3, 1, 2)} | {"short": turns.taken(short)}
    assert order_of(turns, turns.taken(long), waiters) == [1, "short", 2, 3]


def test_a_place_that_was_given_back_cannot_be_snatched_from_a_waiter():
    turns, long, seen = Turns(1), new_call(), []

    @contextlib.contextmanager
    def twice():
        with turns.taken(long):
            yield
        with turns.taken(long):
            seen.append("long")

    @contextlib.contextmanager
    def short():
        with turns.taken(new_call()):
            yield seen.append("short")

    order_of(turns, twice(), {"short": short()})
    assert seen == ["short", "long"]


def test_a_claim_that_must_wait_is_passed_and_asked_again():
    turns, ended = Turns(1), []
    first = SimpleNamespace(begin=lambda: True, end=lambda: ended.append("first"))
    second = SimpleNamespace(begin=lambda: bool(ended), end=lambda: ended.append("second"))
    waiters = {2: turns.taken(new_call(), 0, second), 1: turns.taken(new_call(), 0, first)}
    assert order_of(turns, turns.taken(new_call()), waiters) == [1, 2]
    assert ended == ["first", "second"]


def test_a_wait_that_is_cancelled_leaves_nothing_taken():
    turns, cancelled = Turns(1), new_call()
    threading.Thread(
        target=lambda: eventually(lambda: waiting(turns)) and cancelled.cancel()
    ).start()
    with turns.taken(new_call()), pytest.raises(Fault) as raised, turns.taken(cancelled):
        pytest.fail("there was no place")
    assert raised.value.cause is Cause.CANCELLED
    assert (waiting(turns), turns._free) == (0, 1)


def test_a_short_call_gets_a_bounce_buffer_before_the_rest_of_a_long_one(monkeypatch):
    monkeypatch.setattr(bounce, "MAX_BOUNCE_BUFFERS", 1)
    device = SimpleNamespace(current=contextlib.nullcontext, allocate_pinned=lambda _: 4096)
    buffers, long = bounce.BounceBuffers(device), new_call()
    waiters = {part: buffers.borrowed(1, long) for part in range(3)}
    waiters["short"] = buffers.borrowed(1, new_call())
    assert order_of(buffers._turns, buffers.borrowed(1, long), waiters) == [0, "short", 1, 2]
