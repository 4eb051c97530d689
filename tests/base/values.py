"""Bytes that try the limits of the packed form."""

import numpy as np
from hypothesis import strategies as st

# These are zeros, denormals, the largest numbers, infinities and NaNs.
SPECIAL = [0, 0x8000, 1, 0x807F, 0x0080, 0x7F7F, 0xFF7F, 0x7F80, 0xFF80, 0x7FC0, 0xFFFF]


@st.composite
def odd_values(draw, size_bytes):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    top, spread = draw(st.integers(0, 255)), draw(st.sampled_from([1, 15, 16, 256]))
    count = -(-size_bytes // 2)
    exponents = np.maximum(top - rng.integers(spread, size=count), 0)
    values = (rng.integers(1 << 16, size=count) & 0x807F | exponents << 7).astype("<u2")
    for value in draw(st.lists(st.sampled_from(SPECIAL), max_size=3)):
        values[rng.integers(count, size=draw(st.sampled_from([1, 40, count])))] = value
    return values.tobytes()[:size_bytes]
