"""What a caller asks for the blocks of one put. No I/O. Any thread."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from gpucache.base.attributes import MAX_LABEL_CHARS, MAX_TTL_S, PUT_TERMS, hash_label
from gpucache.errors import InvalidArgument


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

    def packed(self, tenant: str, count: int) -> bytes:
        """The terms of `count` keys, as they go on the wire."""
        one = np.array((hash_label(tenant, self.label), self.ttl_ms, self.keep), PUT_TERMS)
        return one.tobytes() * count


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
