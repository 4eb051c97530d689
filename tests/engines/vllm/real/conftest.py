import functools

import pytest
from engine import Engine
from tiny_model import write_model

from gpucache.testing import EmbeddedServer


@pytest.fixture(scope="session")
def cache():
    """Tests that share it keep apart by their prompts, salts or weights."""
    with EmbeddedServer("512MiB") as cache:
        yield cache


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the folder of an architecture and a seed. Tests share it, so none may write to it."""

    @functools.cache
    def folder(architecture="llama", seed=0):
        return write_model(tmp_path_factory.mktemp(architecture), architecture, seed)

    return folder


@pytest.fixture
def start_engine(cache, request):
    """Takes Engine's arguments, and ends the engine with the test."""

    def start(model, cache=cache, **arguments):
        engine = Engine(model, cache, **arguments)
        request.addfinalizer(engine.close)
        return engine

    return start
