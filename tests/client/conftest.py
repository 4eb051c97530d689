import pytest

from tests.support.machines import GPUS, Machine


@pytest.fixture(params=["cpu", *GPUS])
def machine(request, monkeypatch, start_server, tmp_path):
    return Machine(request.param, monkeypatch, start_server, tmp_path)
