"""What a caller asks for the blocks of one put. No I/O. Any thread."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpucache.base.attributes import MAX_LABEL_CHARS, MAX_TTL_S, PUT_TERMS, hash_label
from gpucache.contract import KEY_BYTES
from gpucache.errors import InvalidArgument

_KEY = np.dtype(f"S{KEY_BYTES}")


@dataclass(frozen=True, slots=True)
class Terms:
    label: str
    ttl_ms: int
    keep: bool

    @classmethod
    def of(cls, label: object, ttl_s: object, keep: object) -> "Terms | None":
        """Checks a caller's arguments. None means that they ask for nothing."""
        if label is None and ttl_s is None and keep is False:
            return None
        if not isinstance(keep, bool | np.bool_):
            raise InvalidArgument(f"keep must be True or False, not {keep!r:.40}")
        return cls("" if label is None else checked_label(label), _milliseconds(ttl_s), bool(keep))

    @property
    def ends_life(self) -> bool:
        """Whether the blocks can be erased or can expire."""
        return bool(self.label or self.ttl_ms)

    def record(self, tenant: str) -> tuple[int, int, bool]:
        return hash_label(tenant, self.label), self.ttl_ms, self.keep

    def packed(self, tenant: str, keys: bytes) -> bytes:
        """The keys' terms, as they go on the wire."""
        return np.array(self.record(tenant), PUT_TERMS).tobytes() * (len(keys) // KEY_BYTES)


class MixedTerms:
    """The terms of a put whose chains each have their own. It never changes. Any thread calls it.

    It finds them by key, since each shard and each lease gets only a part of the put's keys.
    """

    def __init__(self, chains: Sequence[bytes], terms: Sequence[Terms | None]) -> None:
        self._terms = [each or Terms("", 0, False) for each in terms]
        self.ends_life = any(each.ends_life for each in self._terms)
        self.keep = any(each.keep for each in self._terms)
        keys = np.frombuffer(b"".join(chains), _KEY)
        order, counts = keys.argsort(kind="stable"), [len(each) // KEY_BYTES for each in chains]
        self._keys, self._chains = keys[order], np.arange(len(chains)).repeat(counts)[order]

    def packed(self, tenant: str, keys: bytes) -> bytes:
        records = np.array([each.record(tenant) for each in self._terms], PUT_TERMS)
        return records[self._chains[self._keys.searchsorted(np.frombuffer(keys, _KEY))]].tobytes()


def checked_label(label: object) -> str:
    """The error leaves the label out, since it may name a person."""
    if not isinstance(label, str):
        raise InvalidArgument(f"a label must be a str, not {type(label).__name__}")
    if not 0 < len(label) <= MAX_LABEL_CHARS:
        raise InvalidArgument(f"a label has 1 to {MAX_LABEL_CHARS} characters, not {len(label)}")
    return label


def _milliseconds(ttl_s: object) -> int:
    if ttl_s is None:
        return 0
    is_number = isinstance(ttl_s, numbers.Real) and not isinstance(ttl_s, bool)
    if not is_number or not 0 < ttl_s <= MAX_TTL_S:  # type: ignore[operator]
        raise InvalidArgument(f"ttl_s must be above 0 and at most {MAX_TTL_S}, not {ttl_s!r:.40}")
    return math.ceil(1000 * float(ttl_s))  # type: ignore[arg-type]
