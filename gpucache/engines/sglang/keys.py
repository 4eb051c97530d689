"""Makes keys from SGLang's page hashes, which come in batches of a chain. Any thread runs it."""

import functools
from collections.abc import Sequence

from gpucache import ROUTE_BYTES, EngineBlockContract


def candidate_keys(
    contract: EngineBlockContract, hashes: Sequence[str], before: Sequence[str] | None
) -> list[list[bytes]]:
    """Two lists of keys under which these pages may be stored. A writer uses the first.

    A page shares the route of its run if the hashes `before` it are known, and otherwise has a
    route of its own. Neither key depends on where a batch begins. Readers try both lists, because
    SGLang's decode nodes write without the earlier hashes, and its hybrid controller passes None at
    the start of a chain.
    """
    alone = [contract.keys_from_hashes([each])[0] for each in hashes]
    known = before or ()

    # `keys_from_hashes` on the whole chain gives the same routes, but repeats work for each batch.
    @functools.cache
    def route(first: int) -> bytes:
        head = known[first] if first < len(known) else hashes[first - len(known)]
        return contract.keys_from_hashes([head])[0][:ROUTE_BYTES]

    places = enumerate(alone, len(known))
    in_runs = [route(_first_of_run(place)) + key[ROUTE_BYTES:] for place, key in places]
    return [alone, in_runs] if before is None else [in_runs, alone]


def _first_of_run(place: int) -> int:
    """0, or the greatest power of four that is not above `place`."""
    return place and 1 << ((place.bit_length() - 1) & ~1)
