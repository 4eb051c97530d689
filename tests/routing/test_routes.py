from hypothesis import given
from hypothesis import strategies as st

from gpucache.routing.routes import Routes
from tests.support.members import owner, snapshot_of

ROUTES = Routes(snapshot_of(1, "abcde"))


@given(st.lists(st.integers(0, 12), max_size=40))
def test_each_key_goes_to_its_owner_in_order_and_the_first_key_s_owner_is_first(routes):
    keys = [bytes([route]) * 8 + bytes([at]) * 24 for at, route in enumerate(routes)]
    expected = {}
    for at, key in enumerate(keys):
        expected.setdefault(f"{owner('abcde', key)}.invalid", []).append(at)
    found = []
    for address, own_keys, positions in ROUTES.split(b"".join(keys)):
        found.append((address.host, list(range(len(keys)) if positions is None else positions)))
        assert own_keys == b"".join(keys[at] for at in found[-1][1])
    assert found == list(expected.items())
