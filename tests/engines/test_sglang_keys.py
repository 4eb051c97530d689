from hypothesis import given
from hypothesis import strategies as st

from gpucache.engines.sglang.keys import candidate_keys
from tests.cli.commands import contract

CHAIN = [f"{place:064x}" for place in range(300)]


@given(st.integers(0, 300), st.integers(0, 128))
def test_a_batch_has_the_keys_that_it_has_in_its_whole_chain(start, count):
    batch, whole = CHAIN[start : start + count], contract().keys_from_hashes(CHAIN)
    written, fallback = candidate_keys(contract(), batch, CHAIN[:start])
    assert written == whole[start : start + count]
    assert fallback == candidate_keys(contract(), batch, None)[0]
