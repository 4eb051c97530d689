import contextlib

import pytest

from tests.support.machines import GPUS, Machine


@pytest.fixture(params=["cpu", *GPUS])
def machine(request, monkeypatch, start_server, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Machine(request.param, monkeypatch, start_server, stack, tmp_path)
