"""Every message, and its msgpack form. `docs/protocol.md` says what each means. Any thread."""

import functools
from enum import IntEnum, StrEnum
from typing import Annotated, Any, get_args

import msgpack
import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from gpucache.base.attributes import ATTRIBUTES, PUT_TERMS
from gpucache.contract import KEY_BYTES, MAX_CONTRACT_BYTES
from gpucache.errors import Cause, Fault

MAX_KEYS = 8192
MAX_CONTRACTS = 64
MAX_LOOKUP_PAIRS = 8 * MAX_KEYS  # This bounds a lookup's keys times its contracts.
MAX_WAIT_MS = 5000
_MAX_ITEMS = 64  # This bounds each array and each map.
MAX_HOLDERS = 3  # of one block, in its location
MAX_ANNOUNCED_PACKS = 1024
FLUSH_BAR_S = 10  # For this long after a flush, a member fetches none of its blocks.
LOCATIONS = "locations"  # the feature of a member: it holds any key, and speaks to its peers
LIFETIMES = "lifetimes"  # the feature of a server that labels, keeps, expires and erases blocks
PACKING = "packing"  # the feature of a server that stores packed blocks, and checksums
WATCHES = "watches"  # the feature of a server that answers `Watch`
KEY_END_BYTES = 8  # A feed names a block by this many of its key's last bytes.
MAX_FEED_BLOCKS = 65_536
MAX_BAR_MS = 60_000
MAX_RECHECKED = 64  # blocks of one pin

Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Token = Annotated[bytes, Meta(min_length=16, max_length=16)]
Contract = Annotated[bytes, Meta(max_length=MAX_CONTRACT_BYTES)]
Keys = Annotated[bytes, Meta(max_length=MAX_KEYS * KEY_BYTES)]
Numbers = Annotated[bytes, Meta(max_length=MAX_KEYS * 8)]
PackedTerms = Annotated[bytes, Meta(max_length=MAX_KEYS * PUT_TERMS.itemsize)]
PackedAttributes = Annotated[bytes, Meta(max_length=MAX_KEYS * ATTRIBUTES.itemsize)]
PackedChecksums = Annotated[bytes, Meta(max_length=MAX_KEYS * 4)]
Agent = Annotated[str, Meta(max_length=64)]
Wait = Annotated[int, Meta(ge=0, le=MAX_WAIT_MS)]


class Purpose(StrEnum):
    """Why a `Locate` is sent, which decides what the member counts and starts."""

    LOOKUP = "lookup"
    PREFETCH = "prefetch"  # a lookup whose blocks will be read next
    GET = "get"
    PUT = "put"
    REFILL = "refill"  # The member begins to read these blocks from the cold tier.
    CHECK = "check"  # An owner has named this member as a holder.


class Here(IntEnum):
    """Where a member has a block itself."""

    NOWHERE = 0
    MEMORY = 1
    COLD = 2


class Message(msgspec.Struct, frozen=True, tag=True):
    """The base of all messages. Unknown fields are ignored, so a later release can add some."""


# Requests on the control connection


class Hello(Message, frozen=True, omit_defaults=True):
    """Opens a control connection, under an id that the client chose."""

    client: Token
    epoch: Number = 0  # If not 0, the client is a member, and this epoch lists it.


class Lookup(Message, frozen=True):
    """Asks which keys are stored under all of the contracts. It pins nothing."""

    contracts: Annotated[list[Contract], Meta(min_length=1, max_length=MAX_CONTRACTS)]
    keys: Keys
    epoch: Number = 0  # the epoch that routed the keys; 0 from a client that knows no fleet
    wait_ms: Wait = 0  # the `wait_ms` of the Get that may follow
    refill: bool = False
    touch: bool = False  # It only records a use of the chain, and finds nothing.


class Get(Message, frozen=True):
    """Asks for a pin on the stored prefix of the keys."""

    lease: Number
    contract: Contract
    keys: Keys
    shared: bool = False
    follows: Number = 0
    epoch: Number = 0
    wait_ms: Wait = 0
    provisional: bool = False  # The client asks again for the rest, so the first miss ends it.
    held: bool = False  # A member fetches nothing from its peers for it.
    in_parts: bool = False  # A member may grant what it has fetched so far, and say `more`.
    is_copy: bool = False  # The blocks will be stored elsewhere, with their attributes.
    packing: Number = 0  # the newest version that the client unpacks; with 0, the server does


class ReservePut(Message, frozen=True):
    """Asks for a fill, with room for those of the keys that are not stored."""

    lease: Number
    contract: Contract
    keys: Keys
    shared: bool = False
    follows: Number = 0
    wait_ms: Wait = 0
    epoch: Number = 0
    most_blocks: Number = 0  # If not 0, the keys end before a missing one past this many.
    terms: PackedTerms = b""  # for each key, or empty if the put has none
    is_copy: bool = False  # It has no terms, and its commit gives the blocks' attributes.
    packing: Number = 0  # the version in which its blocks are packed, or 0 if they are raw


class Commit(Message, frozen=True):
    """Ends a fill, and stores its first `count` blocks."""

    generation: Token
    lease: Number
    count: Number
    mutation: Number = 0  # If not 0, a repeat with this number gets the first one's reply.
    wait_ms: Wait = 0  # for the keys' owners to hear of the blocks
    attributes: PackedAttributes = b""  # for each of a copy's blocks, or empty if none has any
    checksums: PackedChecksums = b""  # for each block, or empty if none has one
    skipped: Numbers = b""  # one bit for each block that does not fit this form; or empty


class Recheck(Message, frozen=True):
    """Says that some of a pin's blocks failed their checksums. The server drops those that do."""

    generation: Token
    lease: Number
    blocks: Annotated[bytes, Meta(min_length=8, max_length=MAX_RECHECKED * 8)]
    wait_ms: Wait = 0


class ReleaseCancel(Message, frozen=True):
    """Ends leases without storing anything. Repeating it is harmless."""

    generation: Token
    leases: Numbers


class Invalidate(Message, frozen=True):
    """Removes the keys' blocks, and voids fills of them that are under way."""

    contract: Contract
    keys: Keys
    epoch: Number = 0
    mutation: Number = 0
    wait_ms: Wait = MAX_WAIT_MS


class Erase(Message, frozen=True):
    """Removes this server's blocks of one label, and voids fills of it that are under way."""

    label: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    token: Token  # It is new for each erasure, and the same at every shard.
    tenant: str = ""  # An operator names one.
    epoch: Number = 0
    wait_ms: Wait = MAX_WAIT_MS
    bar_ms: Annotated[int, Meta(ge=0, le=MAX_BAR_MS)] = 0  # A member fetches none for this long.


class Locate(Message, frozen=True):
    """Asks a member which of the blocks it has, and which other members it knows to hold them."""

    contracts: Annotated[list[Contract], Meta(min_length=1, max_length=MAX_CONTRACTS)]
    keys: Keys
    epoch: Number
    purpose: Purpose
    wait_ms: Wait = 0  # the `wait_ms` of the Get that may follow
    tenant: str = ""  # Only a member names one.


class Register(Message, frozen=True):
    """Tells a member that an engine on its node loads blocks of this contract."""

    contract: Contract


class Fetch(Get, frozen=True):
    """A member's Get of another's own blocks, for a tenant."""

    tenant: str = ""


class AskKey(Message, frozen=True):
    """Asks a member for the RDMA key of a segment, or with 0, of a page that holds nothing."""

    segment: Number
    wait_ms: Wait = 0  # for the segment to be registered


class ConfirmRead(Message, frozen=True):
    """Says that some of a pin's blocks were read by RDMA. It is refused unless the pin is live."""

    lease: Number
    first: Number
    count: Number


class Announce(Message, frozen=True):
    """Tells an owner or a standby which of its keys' blocks this member holds, and which not."""

    generation: Token
    sequence: Number  # It rises with each `Announce` and `Forget`, so a late one is ignored.
    epoch: Number
    # The keys are in groups, each of one tenant and one contract.
    tenants: list[str]
    contracts: list[Contract]
    counts: Numbers
    keys: Keys
    held: Numbers  # one bit for each key
    packs: Annotated[bytes, Meta(max_length=MAX_ANNOUNCED_PACKS * 16)] = b""  # newly published
    completes: bytes = b""  # the `record` that now has all of this member's blocks, or empty


class Forget(Message, frozen=True):
    """Passes an invalidation on to another member."""

    generation: Token
    sequence: Number
    epoch: Number
    tenant: str
    contract: Contract
    keys: Keys
    bar_ms: Wait  # For this long, the member fetches none of the blocks.
    tombstone: Annotated[bytes, Meta(max_length=16)] = b""  # the id of the sender's, if any


class ReadSnapshot(Message, frozen=True):
    """Asks for the newest snapshot that the shard knows."""


class Sample(Message, frozen=True):
    """Asks for the stored contract nearest to this one, and for a key if the two are equal."""

    contract: Contract


class Watch(Message, frozen=True):
    """Asks which blocks have come or gone since `cursor`, and which of `keys` are in memory."""

    contracts: Annotated[list[Contract], Meta(min_length=1, max_length=MAX_CONTRACTS)]
    keys: Keys
    feed: Annotated[bytes, Meta(max_length=16)] = b""  # Both are those of the last `Watched`.
    cursor: Number = 0


class OpenLane(Message, frozen=True):
    """Asks for a ticket that opens one lane."""


class Attach(Message, frozen=True):
    """Asks for a ticket to the shared path."""


class Status(Message, frozen=True):
    """Asks for the server's status report."""


class Drain(Message, frozen=True):
    """Starts or stops refusing new leases."""

    draining: bool


class CutOff(Message, frozen=True):
    """Takes all leases away from a holder that is stuck."""

    holder: str


class Flush(Message, frozen=True):
    """Removes all the blocks that match a tenant, a namespace and a model."""

    tenant: str | None = None  # None matches any.
    namespace: str | None = None
    model: str | None = None
    wait_ms: Wait = MAX_WAIT_MS


class Revoke(Message, frozen=True):
    """Adds revocations to the server's list."""

    revocations: bytes  # in the form of revoked.json


class Suspend(Message, frozen=True):
    """Asks the server to give up its GPU memory."""

    timeout_ms: Annotated[int, Meta(ge=0, le=3_600_000)]
    checkpoint: bool = True


class Resume(Message, frozen=True):
    """Asks a suspended server to take its GPU memory again."""

    timeout_ms: Annotated[int, Meta(ge=0, le=3_600_000)]


class Fence(Message, frozen=True):
    """Asks a shard to agree to leave the published epoch."""

    name: str  # the name that the operator expects this server to have
    current: bytes  # the published snapshot; empty before the first


class Publish(Message, frozen=True):
    """Tells a shard of a snapshot that has been published."""

    snapshot: bytes


Operation = Status | Drain | Suspend | Resume | CutOff | Revoke | Flush | Fence | Publish
Request = (
    (Hello | Lookup | Get | ReservePut | Commit | Recheck | ReleaseCancel | Invalidate | Erase)
    | (Locate | Register | Fetch | AskKey | ConfirmRead | Announce | Forget)
    | (ReadSnapshot | Sample | Watch | OpenLane | Attach | Operation)
)

# Replies


class Welcome(Message, frozen=True):
    """Answers `Hello` with the client's identity and the server's limits."""

    generation: Token
    identity: str
    tenant: str
    permissions: list[str]
    max_lease_bytes: Number
    lease_ttl_ms: Number
    retention_ms: Number = 0  # how long a numbered mutation is remembered
    shard: str = ""  # the server's name in its fleet, or empty
    limits_fills: bool = False  # whether the server heeds `most_blocks`
    features: list[str] = []


class Found(Message, frozen=True):
    """Answers `Lookup`. `cause` says why, if not every key was looked up."""

    present: Numbers  # one bit for each key, the lowest bit first
    cause: Cause | None = None
    cold: Numbers = b""  # likewise for those that need the cold tier; empty if none does
    remote: Numbers = b""  # likewise for those that a member must fetch from another


class Located(Message, frozen=True):
    """Answers `Locate`, for each contract and in that for each key that was admitted."""

    here: bytes  # a byte each, which is a `Here`
    holders: bytes  # `MAX_HOLDERS` of u16 each, counting `members` from 1; empty if none is known
    members: bytes  # names, with a space between them
    partial: bool = False  # The standby may know holders that this member does not.
    cause: Cause | None = None


class Heard(Message, frozen=True):
    """Answers `Announce` and `Forget`."""

    record: bytes  # This changes when the member has lost what the sender told it.
    epoch: Number


class Granted(Message, frozen=True):
    """Answers `Get` and `ReservePut`. `cause` says why, if a fault cut the lease short."""

    count: Number
    positions: Numbers = b""
    segments: Numbers = b""
    offsets: Numbers = b""
    cause: Cause | None = None
    more: bool = False  # The blocks after these are being fetched, so ask again for the rest.
    attributes: PackedAttributes = b""  # for each block of a copy's pin, or empty if none has any
    unkept: Number = 0  # how many stored blocks did not fit the tenant's kept share
    checksums: PackedChecksums = b""  # for each block of a pin, or empty if none has one
    packed: Numbers = b""  # one bit for each block of a pin; empty if all are raw
    agent: Agent = ""  # A member can read the blocks by RDMA from the NIXL agent of this name.


class Counted(Message, frozen=True):
    """Answers `Commit`, `Recheck`, `ConfirmRead`, `ReleaseCancel`, `Invalidate` and `Erase`."""

    count: Number
    cause: Cause | None = None
    unkept: Number = 0


class LaneTicket(Message, frozen=True):
    """Answers `OpenLane` with a ticket for one use, and the lane's keys."""

    ticket: Token
    to_server_key: bytes  # Both keys are empty where lanes are not encrypted.
    to_client_key: bytes
    max_record_bytes: Annotated[int, Meta(ge=1, le=2**31)]


class AttachTicket(Message, frozen=True):
    """Answers `Attach` with a ticket, the socket's path and the proof to expect there."""

    ticket: Token
    proof: Token
    path: bytes


class MemoryKey(Message, frozen=True):
    """Answers `AskKey`."""

    agent: Agent
    metadata: Annotated[bytes, Meta(max_length=64 << 10)] = b""  # NIXL's; empty if there is no key
    address: Annotated[int, Meta(ge=0, le=2**60)] = 0  # of the segment, in that agent's process
    size_bytes: Annotated[int, Meta(ge=0, le=2**60)] = 0
    on_gpu: bool = False


class Published(Message, frozen=True):
    """Answers `ReadSnapshot`."""

    snapshot: bytes  # empty where the server knows none


class Sampled(Message, frozen=True):
    """Answers `Sample`."""

    contract: Contract
    key: Annotated[bytes, Meta(max_length=KEY_BYTES)]


class Watched(Message, frozen=True):
    """Answers `Watch`."""

    feed: Token
    cursor: Number
    changed: Annotated[bytes, Meta(max_length=MAX_FEED_BLOCKS * KEY_END_BYTES)]
    has_gap: bool  # Any block may have changed.
    count: Number  # of the keys, those that the tenant's rate admitted
    held: Numbers  # one bit for each of those


class Report(Message, frozen=True):
    """Answers an operator's request with the status after it took effect."""

    json: bytes


class Refused(Message, frozen=True):
    """Answers any request that failed. `detail` is for people to read."""

    cause: Cause
    detail: str


Reply = (
    Welcome
    | Found
    | Located
    | Heard
    | Granted
    | Counted
    | LaneTicket
    | AttachTicket
    | MemoryKey
    | Published
    | Sampled
    | Watched
    | Report
    | Refused
)

# On the shared path's socket, from the client


class Redeem(Message, frozen=True):
    """Presents the ticket from an `AttachTicket`."""

    ticket: Token  # sent with the client's pidfd


class Want(Message, frozen=True):
    """Asks for a segment's FD."""

    segment: Number
    gpu: Token | None = None  # the UUID of the GPU that the client uses


class Unmapped(Message, frozen=True):
    """Says that the client does not have the segment mapped."""

    segment: Number


class Detach(Message, frozen=True):
    """Says that the client has unmapped every segment, and is leaving."""


# On the shared path's socket, from the server


class Attached(Message, frozen=True):
    """Answers `Redeem` with the proof that this server issued the ticket."""

    proof: Token


class Offer(Message, frozen=True):
    """Names a segment that the client may map ahead of its use."""

    segment: Number


class Handle(Message, frozen=True):
    """Answers `Want` with what the client needs to map the segment."""

    segment: Number  # sent with the segment's FD
    size_bytes: Number
    on_gpu: bool
    allocation: Token | None = None  # a GPU segment's id, which a suspend does not change


class Withheld(Message, frozen=True):
    """Answers `Want` with the reason why the segment is not handed over."""

    segment: Number
    detail: str


class Unmap(Message, frozen=True):
    """Asks the client to unmap a segment once no transfer uses it."""

    segment: Number


SharedRequest = Redeem | Want | Unmapped | Detach
Notice = Attached | Offer | Handle | Withheld | Unmap | Refused


def encode(message: Message) -> bytes:
    body: bytes = msgpack.packb(msgspec.to_builtins(message, builtin_types=(bytes,)))
    return body


def decode(body: bytes, kinds: Any) -> Any:
    """Decode a message of one of `kinds`, a union of types, or raise a Fault."""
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
    """The `wait_ms` for a call with this much time left: half, so that the bytes can still move."""
    return min(max(0, int(left_s * 1000 / 2)), MAX_WAIT_MS)


def pack_bits(flags: NDArray[np.bool_]) -> bytes:
    return np.packbits(flags, bitorder="little").tobytes()


def unpack_bits(packed: bytes, count: int) -> NDArray[np.uint8]:
    # NumPy pads a short reply with zeros, unless it is empty.
    return np.unpackbits(np.frombuffer(packed or b"\0", np.uint8), count=count, bitorder="little")


def pack_numbers(numbers: Any) -> bytes:
    return np.asarray(numbers, "<i8").tobytes()


def unpack_numbers(packed: bytes) -> NDArray[np.int64]:
    if len(packed) % 8:
        raise Fault(Cause.CORRUPT, "a packed array of numbers is cut short")
    return np.frombuffer(packed, "<i8")


def unpack_checksums(packed: bytes, count: int) -> NDArray[np.uint32]:
    """A new array, which has 0 for each block that has no checksum."""
    if packed and len(packed) != 4 * count:
        raise Fault(Cause.INVALID, f"{len(packed)} bytes are not {count} checksums")
    return np.frombuffer(bytearray(packed or 4 * count), "<u4")


def unpack_records(packed: bytes, kind: np.dtype[np.void], count: int) -> NDArray[np.void] | None:
    """`count` of a put's terms or of blocks' attributes, or None if `packed` is empty."""
    if not packed:
        return None
    if len(packed) != count * kind.itemsize:
        raise Fault(Cause.INVALID, f"{len(packed)} bytes are not {count} terms or attributes")
    records = np.frombuffer(packed, kind)
    if any((records[field].astype(np.int64) < 0).any() for field in kind.names or ()):
        raise Fault(Cause.INVALID, "a label, a time to live or an expiry is not from 0 to 2**63-1")
    return records


@functools.cache
def _by_tag(kinds: Any) -> dict[object, type[Message]]:
    """Map tags to types once. Given the union itself, msgspec would do so for each message."""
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
