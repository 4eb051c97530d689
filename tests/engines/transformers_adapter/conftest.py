import functools

import pytest
import torch

from gpucache.engines.transformers import PrefixCache
from tests.support.forked import ForkedServer


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """On a busy machine, torch's threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def server():
    with ForkedServer("256MiB") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.connect(timeout=60) as client:
        yield client


@pytest.fixture
def revision(request):
    """Keeps each test's blocks apart in the shared server."""
    return request.node.name


@pytest.fixture
def wrap(client, revision):
    return functools.partial(PrefixCache, client, revision=revision)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
