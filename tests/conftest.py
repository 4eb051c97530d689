import contextlib
import functools
import os

import pytest
from hypothesis import settings

import gpucache
from gpucache.cuda import driver
from tests.support.forked import ForkedServer
from tests.support.manual import Reader
from tests.support.members import BY_RDMA

pytest_plugins = [
    f"tests.fixtures.{name}" for name in ("cold", "driver", "fleet", "kubernetes", "launch")
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@functools.cache
def _why_no_gpu():
    try:
        driver.load()
    except gpucache.Unavailable as why:
        return str(why)
    return None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests that read a GPU's free memory need it to themselves."""
    return min(len(os.sched_getaffinity(0)), 8) if _why_no_gpu() else 0


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """However a test of RDMA was chosen, it stays on loopback unless a card was asked for."""
    with pytest.MonkeyPatch.context() as patch:
        uses_rdma = item.get_closest_marker("rdma") or BY_RDMA
        if uses_rdma and "GPUCACHE_TEST_CARD" not in os.environ:
            patch.setenv("UCX_TLS", "tcp")
            patch.setenv("UCX_NET_DEVICES", "lo")
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _why_no_gpu():
        pytest.skip(_why_no_gpu())


@pytest.fixture(autouse=True)
def _no_outside_server(monkeypatch, tmp_path):
    """No test finds a server, or a state directory, that it did not make."""
    for name in ("GPUCACHE_ADDRESS", "GPUCACHE_CREDENTIALS", "GPUCACHE_SOCKET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GPUCACHE_STATE_DIR", str(tmp_path / "default-state"))


@pytest.fixture
def start_server():
    """Takes EmbeddedServer's arguments. Its servers end with the test."""
    with contextlib.ExitStack() as servers:
        yield lambda *args, **options: servers.enter_context(ForkedServer(*args, **options))


@pytest.fixture
def server(start_server):
    return start_server("64MiB")


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """Follows a page of the manual."""
    monkeypatch.chdir(tmp_path)
    with Reader(monkeypatch) as reader:
        yield reader


@pytest.fixture(params=["tcp", "shared"])
def data_path(request):
    return request.param
