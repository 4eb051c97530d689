"""The table of locations against a dictionary, and what its listener takes in."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpucache.errors import Fault
from gpucache.membership.ownership_table import SLOTS, slots_of
from gpucache.server.peers import listener
from gpucache.server.peers.listener import FILLING_S, Listener
from gpucache.server.peers.locations import Locations
from gpucache.transport.wire import messages as m
from tests.store.rig import keys

ALL = np.ones(SLOTS, np.bool_)
KEYS = [keys(f"key {number}", 1) for number in range(6)]
STEPS = st.tuples(
    st.booleans(), st.integers(1, 5), st.sampled_from("xy"), st.lists(st.sampled_from(KEYS))
)


@settings(max_examples=50)
@given(st.lists(STEPS, max_size=30))
def test_a_location_has_the_newest_few_holders_of_its_own_tenant(steps):
    table, model = Locations(64), {}
    for is_held, holder, tenant, some in steps:
        (table.add if is_held else table.remove)(holder, tenant, b"c", b"".join(some))
        for key in set(some):
            known = model.get((tenant, key), [])
            if is_held:
                model[tenant, key] = known if holder in known else [holder, *known][: m.MAX_HOLDERS]
            else:
                model[tenant, key] = [each for each in known if each != holder]
    for tenant in "xy":
        found = table.find(tenant, b"c", b"".join(KEYS)).tolist()
        assert [list(filter(None, row)) for row in found] == [
            model.get((tenant, k), []) for k in KEYS
        ]
    assert not table.find("x", b"other", b"".join(KEYS)).any()
    assert len(table) == sum(map(bool, model.values()))


def test_a_full_table_takes_room_from_the_tenant_that_has_most():
    table, modest = Locations(20_000), keys("modest", 4000)
    table.add(1, "modest", b"c", modest)
    for number in range(20):
        table.add(1, "greedy", b"c", latest := keys(f"greedy {number}", 4000))
    assert len(table) == 20_000
    assert table.find("modest", b"c", modest)[:, 0].all()
    assert table.find("greedy", b"c", latest)[:, 0].all()


def announcement(sequence, some, held=True, generation=b"1" * 16, completes=b""):
    counts, bits = m.pack_numbers([len(some) // 32]), m.pack_bits(np.full(len(some) // 32, held))
    return m.Announce(generation, sequence, 1, ["t"], [b"c"], counts, some, bits, b"", completes)


class Heard(Listener):
    def __init__(self):
        super().__init__(64, bytes(16))
        self.adopt({"b", "c"}, ALL, 0, continues=False)

    def tell(self, name, message, now=0):
        if self.is_new(name, message):
            self.hear(name, message, now)
        return self.token(name)

    def of(self, key):
        numbers, names = self.holders("t", [b"c"], key)
        return [names[number - 1] for number in numbers.ravel().tolist() if number]


def test_a_late_or_doubled_announcement_changes_nothing():
    heard = Heard()
    for message in (announcement(1, KEYS[0]), announcement(3, KEYS[0], held=False)) * 2:
        heard.tell("b", message)
    heard.tell("b", announcement(2, KEYS[0]))
    assert heard.of(KEYS[0]) == []


def test_what_a_member_told_before_it_restarted_or_left_is_forgotten():
    heard = Heard()
    tokens = [heard.tell(name, announcement(5, KEYS[0])) for name in "bc"]
    assert heard.tell("b", announcement(1, KEYS[1], generation=b"2" * 16)) not in tokens
    heard.tell("b", announcement(5, KEYS[0]))
    assert (heard.of(KEYS[0]), heard.of(KEYS[1])) == (["c"], ["b"])
    heard.adopt({"b"}, ALL, 0, continues=True)
    assert heard.of(KEYS[0]) == []
    kept = ALL.copy()
    kept[slots_of(KEYS[1])] = False
    heard.adopt({"b"}, kept, 0, continues=True)
    while heard.sweep():
        pass
    assert len(heard.locations) == 0


def test_a_table_is_filling_until_all_have_told_or_none_tells_more():
    heard = Heard()
    token = heard.tell("b", announcement(1, KEYS[0], completes=b"an earlier start's"), now=5)
    assert heard.is_filling(FILLING_S + 4) and not heard.is_filling(FILLING_S + 5)
    heard.tell("b", announcement(2, b"", completes=token))
    assert heard.is_filling(0)
    heard.expect_nothing_of("c")
    assert not heard.is_filling(0)


@pytest.mark.parametrize("counts", [[2], [1, 0], [], [-1]])
def test_an_announcement_whose_groups_do_not_fit_is_refused(counts):
    message = m.Announce(bytes(16), 1, 1, ["t"], [b"c"], m.pack_numbers(counts), KEYS[0], b"")
    with pytest.raises(Fault, match="do not fit"):
        listener.check(message)
