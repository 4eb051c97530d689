import functools

import pytest

from gpucache.transport.control import Control
from tests.support.members import Members, key_owned, keys_owned
from tests.support.servers import eventually


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    with Members(tmp_path_factory.mktemp("fleet")) as fleet:
        for name in "abc":
            fleet.start(name)
        yield fleet


@pytest.fixture
def arrange(running):
    """Sets the members. A shard refuses slots that it regains until their old blocks are gone."""

    def arrange(members):
        running.plane.apply_membership(members)
        eventually(lambda: not any(running.membership(name)["dropping"] for name in "abc"))

    return arrange


@pytest.fixture
def fleet(running, arrange):
    """Shards a and b, and c which waits outside."""
    arrange(running.named("ab"))
    return running


@pytest.fixture
def new_key(request):
    return functools.partial(key_owned, request.node.name)


@pytest.fixture
def new_keys(request):
    return functools.partial(keys_owned, request.node.name)


class Sent(list):
    """This process's requests, each with its address. `before` is called with each."""

    def before(self, address, request):
        pass

    def to(self, kind):
        return sorted(address for address, request in self if isinstance(request, kind))


@pytest.fixture
def sent(monkeypatch):
    sent, send = Sent(), Control._send

    def note_and_send(control, request_id, request):
        sent.append((str(control.address), request))
        sent.before(str(control.address), request)
        return send(control, request_id, request)

    monkeypatch.setattr(Control, "_send", note_and_send)
    return sent
