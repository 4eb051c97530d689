import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpucache.base import linux
from gpucache.errors import Fault
from gpucache.memory.exports import ExportCache
from tests.support.servers import eventually


@pytest.fixture
def made():
    return []


@pytest.fixture
def cache(made):
    cache = ExportCache()
    cache.offer(1, lambda: made.append(linux.memfd("export")) or made[-1])
    yield cache
    cache.drop(1)


def is_open(fd):
    return os.path.exists(f"/proc/self/fd/{fd}")


def refusal(cache):
    try:
        with cache.pinned(1):
            return None
    except Fault as fault:
        return str(fault)


def test_a_drop_refuses_new_requests_and_waits_for_those_in_flight(cache, made):
    with ThreadPoolExecutor() as threads:
        with cache.pinned(1) as fd:
            dropped = threads.submit(cache.drop, 1)
            assert "closed" in eventually(lambda: refusal(cache))
            assert is_open(fd)
            assert not dropped.done()
        dropped.result()
    assert made == [fd]
    assert not is_open(fd)


def test_quiescing_closes_every_fd_and_a_resume_exports_anew(cache, made):
    with cache.pinned(1) as fd:
        with pytest.raises(Fault, match="on its way"):
            cache.quiesce(0.01)
        assert is_open(fd)
    cache.quiesce(0)
    assert not is_open(fd)
    assert "suspended" in refusal(cache)
    cache.resume()
    assert (refusal(cache), refusal(cache), len(made)) == (None, None, 2)
