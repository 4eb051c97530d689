import contextlib

import pytest

from tests.support.server_process import ServerProcess


@contextlib.contextmanager
def _launcher(tmp_path_factory):
    servers = []

    def launch(*args, directory=None, **options):
        directory = directory or tmp_path_factory.mktemp("server")
        servers.append(stack.enter_context(ServerProcess(directory, *args, **options)))
        return servers[-1]

    with contextlib.ExitStack() as stack:
        yield launch
    for server in servers:
        log = server.log.read_text()
        assert "connection_bug" not in log or "planted" in log, log


@pytest.fixture
def launch(tmp_path_factory):
    """Takes ServerProcess's arguments. The test fails if a connection met a bug in the server."""
    with _launcher(tmp_path_factory) as launch:
        yield launch


@pytest.fixture(scope="module")
def launch_for_module(tmp_path_factory):
    with _launcher(tmp_path_factory) as launch:
        yield launch
