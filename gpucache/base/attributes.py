"""What travels with a block to every tier and member, and what a put may ask for it. Any thread."""

import functools
import hashlib

import numpy as np
from numpy.typing import NDArray

MAX_LABEL_CHARS = 1024
MAX_TTL_S = 10 * 365 * 86400

# A label is its hash, and `expires_ms` is in Unix time. In each field, 0 means that there is none.
ATTRIBUTES = np.dtype([("label", "<u8"), ("expires_ms", "<i8")])
PUT_TERMS = np.dtype([("label", "<u8"), ("ttl_ms", "<i8"), ("keep", "u1")])

Attributes = NDArray[np.void]  # an `ATTRIBUTES` for each block
PutTerms = NDArray[np.void]  # a `PUT_TERMS` for each key


@functools.lru_cache(maxsize=1024)
def hash_label(tenant: str, label: str) -> int:
    """A label as servers know it. Equal labels of two tenants have different hashes."""
    if not label:
        return 0
    key = hashlib.blake2b(tenant.encode(), person=b"gpucache labels").digest()
    digest = hashlib.blake2b(label.encode(errors="surrogatepass"), key=key, digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1 | 1  # The wire's numbers have 63 bits.


def are_set(attributes: Attributes) -> NDArray[np.bool_]:
    """For each block, whether it has a label or an expiry."""
    flags: NDArray[np.bool_] = (attributes["label"] != 0) | (attributes["expires_ms"] != 0)
    return flags
