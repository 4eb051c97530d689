"""One server for all the tests of a file, where starting one for each would be slow."""

import pytest

from tests.support.forked import ForkedServer


def module_server(*args, **options):
    """Returns a fixture, to be assigned to its name. Takes EmbeddedServer's arguments."""

    @pytest.fixture(scope="module")
    def running():
        with ForkedServer(*args, **options) as server:
            yield server

    return running
