"""Every message, and its msgpack form. `docs/protocol.md` says what each means. Any thread."""

import functools
from typing import Annotated, Any, get_args

import msgpack
import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES, MAX_CONTRACT_BYTES
from gpucache.errors import Cause, Fault

MAX_KEYS = 8192
MAX_CONTRACTS = 64
MAX_LOOKUP_PAIRS = 8 * MAX_KEYS  # keys times contracts
MAX_WAIT_MS = 5000
_MAX_ITEMS = 64  # in an array or a map

Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Token = Annotated[bytes, Meta(min_length=16, max_length=16)]
Contract = Annotated[bytes, Meta(max_length=MAX_CONTRACT_BYTES)]
Keys = Annotated[bytes, Meta(max_length=MAX_KEYS * KEY_BYTES)]
Numbers = Annotated[bytes, Meta(max_length=MAX_KEYS * 8)]
Wait = Annotated[int, Meta(ge=0, le=MAX_WAIT_MS)]


class Message(msgspec.Struct, frozen=True, tag=True):
    """Unknown fields are ignored, so that a later release can add optional ones."""


# Requests on the control connection


class Hello(Message, frozen=True):
    client: Token


class Lookup(Message, frozen=True):
    contracts: Annotated[list[Contract], Meta(min_length=1, max_length=MAX_CONTRACTS)]
    keys: Keys
    epoch: Number = 0  # the one that the keys were routed by; 0 from a client that knows no fleet
    wait_ms: Wait = 0  # that of the Get which may follow
    refill: bool = False


class Get(Message, frozen=True):
    lease: Number
    contract: Contract
    keys: Keys
    shared: bool = False
    follows: Number = 0
    epoch: Number = 0
    wait_ms: Wait = 0


class ReservePut(Message, frozen=True):
    lease: Number
    contract: Contract
    keys: Keys
    shared: bool = False
    follows: Number = 0
    wait_ms: Wait = 0
    epoch: Number = 0


class Commit(Message, frozen=True):
    generation: Token
    lease: Number
    count: Number
    mutation: Number = 0  # above 0, a second request of this number gets the first one's reply


class ReleaseCancel(Message, frozen=True):
    generation: Token
    leases: Numbers


class Invalidate(Message, frozen=True):
    contract: Contract
    keys: Keys
    epoch: Number = 0
    mutation: Number = 0
    wait_ms: Wait = MAX_WAIT_MS


class ReadSnapshot(Message, frozen=True):
    pass


class Sample(Message, frozen=True):
    contract: Contract


class OpenLane(Message, frozen=True):
    pass


class Attach(Message, frozen=True):
    pass


class Status(Message, frozen=True):
    pass


class Drain(Message, frozen=True):
    draining: bool


class CutOff(Message, frozen=True):
    holder: str


class Flush(Message, frozen=True):
    tenant: str | None = None  # None stands for any
    namespace: str | None = None
    model: str | None = None
    wait_ms: Wait = MAX_WAIT_MS


class Revoke(Message, frozen=True):
    revocations: bytes  # as in revoked.json; the server adds them to its own


class Suspend(Message, frozen=True):
    timeout_ms: Annotated[int, Meta(ge=0, le=3_600_000)]
    checkpoint: bool = True


class Resume(Message, frozen=True):
    timeout_ms: Annotated[int, Meta(ge=0, le=3_600_000)]


class Fence(Message, frozen=True):
    name: str  # the shard that the operator takes this server for
    current: bytes  # the published snapshot; empty before the first


class Publish(Message, frozen=True):
    snapshot: bytes


Operation = Status | Drain | Suspend | Resume | CutOff | Revoke | Flush | Fence | Publish
Request = (Hello | Lookup | Get | ReservePut | Commit | ReleaseCancel | Invalidate) | (
    ReadSnapshot | Sample | OpenLane | Attach | Operation
)

# Replies


class Welcome(Message, frozen=True):
    generation: Token
    identity: str
    tenant: str
    permissions: list[str]
    max_lease_bytes: Number
    lease_ttl_ms: Number
    retention_ms: Number = 0  # how long a numbered mutation is remembered
    shard: str = ""  # its name in its fleet, if it is in one


class Found(Message, frozen=True):
    present: Numbers  # a bit a key, the lowest bit first
    cause: Cause | None = None


class Granted(Message, frozen=True):
    count: Number
    positions: Numbers = b""
    segments: Numbers = b""
    offsets: Numbers = b""
    cause: Cause | None = None


class Counted(Message, frozen=True):
    count: Number
    cause: Cause | None = None


class LaneTicket(Message, frozen=True):
    ticket: Token
    to_server_key: bytes  # both empty where lanes are not sealed
    to_client_key: bytes
    max_record_bytes: Annotated[int, Meta(ge=1, le=2**31)]


class AttachTicket(Message, frozen=True):
    ticket: Token
    proof: Token
    path: bytes


class Published(Message, frozen=True):
    snapshot: bytes  # empty where the server knows none


class Sampled(Message, frozen=True):
    contract: Contract
    key: Annotated[bytes, Meta(max_length=KEY_BYTES)]


class Report(Message, frozen=True):
    json: bytes


class Refused(Message, frozen=True):
    cause: Cause
    detail: str


Reply = (
    Welcome
    | Found
    | Granted
    | Counted
    | LaneTicket
    | AttachTicket
    | Published
    | Sampled
    | Report
    | Refused
)

# On the shared path's socket, from the client


class Redeem(Message, frozen=True):
    ticket: Token  # with the client's pidfd


class Want(Message, frozen=True):
    segment: Number
    gpu: Token | None = None  # the UUID of the GPU that the client uses


class Unmapped(Message, frozen=True):
    segment: Number


class Detach(Message, frozen=True):
    pass


# ... and from the server


class Attached(Message, frozen=True):
    proof: Token


class Offer(Message, frozen=True):
    segment: Number


class Handle(Message, frozen=True):
    segment: Number  # with the segment's FD
    size_bytes: Number
    on_gpu: bool
    allocation: Token | None = None  # if on a GPU: its id, the same across a suspend


class Withheld(Message, frozen=True):
    segment: Number
    detail: str


class Unmap(Message, frozen=True):
    segment: Number


SharedRequest = Redeem | Want | Unmapped | Detach
Notice = Attached | Offer | Handle | Withheld | Unmap | Refused


def encode(message: Message) -> bytes:
    body: bytes = msgpack.packb(msgspec.to_builtins(message, builtin_types=(bytes,)))
    return body


def decode(body: bytes, kinds: Any) -> Any:
    """One of `kinds`, a union of messages."""
    try:
        plain = msgpack.unpackb(
            body,
            max_array_len=_MAX_ITEMS,
            max_map_len=_MAX_ITEMS,
            max_str_len=8192,
            max_ext_len=0,
            object_pairs_hook=_without_duplicates,
            list_hook=_flat,
        )
        tag = plain.get("type") if isinstance(plain, dict) else None
        if (kind := _by_tag(kinds).get(tag)) is None:
            raise ValueError("its type is missing, or has no place here")
        return msgspec.convert(plain, kind, builtin_types=(bytes,))
    except (ValueError, TypeError, msgpack.UnpackException, msgspec.ValidationError) as error:
        raise Fault(Cause.CORRUPT, f"a malformed message: {str(error)[:200]!r}") from None


def wait_within(left_s: float) -> int:
    """The `wait_ms` of a call with this much time left. The other half is for moving bytes."""
    return min(max(0, int(left_s * 1000 / 2)), MAX_WAIT_MS)


def pack_numbers(numbers: Any) -> bytes:
    return np.asarray(numbers, "<i8").tobytes()


def unpack_numbers(packed: bytes) -> NDArray[np.int64]:
    if len(packed) % 8:
        raise Fault(Cause.CORRUPT, "a packed array of numbers is cut short")
    return np.frombuffer(packed, "<i8")


@functools.cache
def _by_tag(kinds: Any) -> dict[object, type[Message]]:
    """Given the union itself, msgspec would work this out anew for each message."""
    return {kind.__name__: kind for kind in get_args(kinds) or [kinds]}


def _without_duplicates(pairs: Any) -> dict[str, Any]:
    pairs = list(pairs)
    fields = dict(pairs)
    if len(fields) != len(pairs) or any(isinstance(value, dict) for value in fields.values()):
        raise ValueError("a field is named twice, or holds a map")
    return fields


def _flat(items: list[Any]) -> list[Any]:
    # Nesting would let a small frame ask for a great many objects.
    if any(isinstance(item, list | dict) for item in items):
        raise ValueError("an array holds an array or a map")
    return items
