import contextlib

import pytest

from gpucache import vmm
from gpucache.transport.sharing import Sharing
from tests.support import fake_gpu
from tests.support.ranks import Rank


@pytest.fixture(params=["fake-gpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def fake(request, monkeypatch, tmp_path):
    """The fake driver, or None where the test runs against the real one."""
    monkeypatch.setattr(vmm, "_sharing", sharing := Sharing())
    yield fake_gpu.install(monkeypatch, tmp_path) if request.param == "fake-gpu" else None
    with contextlib.suppress(vmm.Unavailable):
        vmm.resume(timeout=0.1)
    for mapping in [each for own in sharing.mapped.values() for each in own]:
        sharing.close(mapping)


@pytest.fixture
def start_rank(fake):
    with contextlib.ExitStack() as ranks:
        yield lambda **environment: ranks.enter_context(Rank(**environment))
