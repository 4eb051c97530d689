import threading

import pytest
from toy_engine import ToyEngine

from gpucache.client.pages.cpu import CpuPages
from gpucache.testing import EmbeddedServer


@pytest.fixture(autouse=True)
def _no_outside_server(monkeypatch, tmp_path):
    for name in ("GPUCACHE_ADDRESS", "GPUCACHE_CREDENTIALS", "GPUCACHE_SOCKET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GPUCACHE_STATE_DIR", str(tmp_path / "default-state"))


@pytest.fixture(autouse=True)
def _nothing_is_late(monkeypatch):
    """On a busy machine, the connector's own limits could turn a hit into a miss."""
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.loads.LOOKUP_TIMEOUT_S", 3600)
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.SAVE_BACKLOG_S", 3600)
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.saves.MOST_WITHHELD_S", 3600)


@pytest.fixture(autouse=True)
def _saves_are_not_gathered(monkeypatch):
    """Otherwise the machine's speed would decide in which step a save starts."""
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.save_queue.GATHER_S", 0)


@pytest.fixture
def _patient(monkeypatch):
    """For a test that counts steps. A busy machine answers a lookup after the step that asked."""
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.lookups.LOOKUP_WAIT_S", 60)
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.lookups._LATE_S", 3600)
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.loads._LOOKUP_LIFE_S", 3600)


@pytest.fixture(scope="session")
def server():
    with EmbeddedServer("256MiB") as server:
        yield server


@pytest.fixture
def own_server():
    """For a test that stops or kills it."""
    with EmbeddedServer("64MiB") as server:
        yield server


@pytest.fixture
def start(server, request):
    """Takes ToyEngine's arguments. A test's engines have a revision that no other test has."""

    def start(*args, server=server, options=(), **arguments):
        found = {"address": server.address, "credentials": str(server.credentials), "timeout": 60}
        options = {**found, "revision": request.node.name, "always_load": True, **dict(options)}
        engine = ToyEngine(*args, options=options, **arguments)
        request.addfinalizer(engine.close)
        return engine

    return start


@pytest.fixture
def gate(monkeypatch):
    """While it is closed, transfers have their leases but copy nothing."""
    gate, copying = threading.Event(), CpuPages.copying
    gate.set()

    def gated(*arguments):
        gate.wait(60)
        return copying(*arguments)

    monkeypatch.setattr(CpuPages, "copying", gated)
    yield gate
    gate.set()
