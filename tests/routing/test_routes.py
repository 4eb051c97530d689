from hypothesis import given
from hypothesis import strategies as st

from gpucache.routing.routes import Routes, split
from tests.support.members import owner, snapshot_of

ROUTES = Routes(snapshot_of(1, "abcde"))


@given(st.lists(st.integers(0, 12), max_size=40))
def test_each_key_goes_to_its_owner_in_order_and_the_first_key_s_owner_is_first(routes):
    keys = [bytes([route]) * 8 + bytes([at]) * 24 for at, route in enumerate(routes)]
    expected = {}
    for at, key in enumerate(keys):
        expected.setdefault(owner("abcde", key), []).append(at)
    shares = split(ROUTES.keepers(b"".join(keys))[0])
    assert [("abcde"[place], list(at)) for place, at in shares] == list(expected.items())
