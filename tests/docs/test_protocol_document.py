"""Clients in other languages are written from docs/protocol.md, so it must be true."""

import hashlib
import re
import struct
import typing

import pytest

from gpucache import contract, errors
from gpucache.base.sizes import format_size as size
from gpucache.membership import snapshot, snapshot_text
from gpucache.server import daemon
from gpucache.server.connections import acceptor, control, lanes
from gpucache.server.requests import replies
from gpucache.server.requests.tickets import MAX_TICKETS_PER_OWNER
from gpucache.server.timings import DEFAULT_TIMINGS
from gpucache.store.keyspaces import MAX_KEYSPACES_PER_TENANT
from gpucache.store.leases.holders import MAX_HOLDERS_PER_TENANT
from gpucache.transport.shared import packets
from gpucache.transport.wire import frames, messages
from tests.support.manual import text_of

DOCUMENT = text_of("docs/protocol.md")
KEYS = [bytes.fromhex(each) for each in re.findall(r"^  ([0-9a-f]{64})$", DOCUMENT, re.MULTILINE)]


def test_the_test_vector_is_what_the_client_makes():
    encoded = re.search(r"```json\n(.*)\n", DOCUMENT)[1].encode()
    example = contract.decode(encoded)
    assert contract.encode(example) == encoded
    assert example.keys(range(1, 8)) == KEYS[:3]
    assert example.keys([1, 2], "s", adapter="a", media=[(1, 1, "h")]) == KEYS[3:4]
    assert example.keys_from_hashes([7, "ab"]) == KEYS[4:]
    assert frames.pack(1, messages.Hello(bytes(range(16)))).hex() in DOCUMENT


def test_the_test_vector_follows_from_the_recipe():
    def sized(*parts):
        return b"".join(struct.pack("<Q", len(part)) + part for part in parts)

    def digest(*parts):
        seed = sized(b"gpucache keys 1", b"org/model", b"r1", b"bfloat16", b"2", b"default")
        return hashlib.sha256(seed + b"".join(parts)).digest()

    def i64(*numbers):
        return struct.pack(f"<{len(numbers)}q", *numbers)

    plain = [digest(sized(b"tokens", b"", b""), i64(*range(1, end))) for end in (3, 5, 7)]
    marked = digest(sized(b"tokens", b"s", b"a"), i64(-(2**63), 1, 1), sized(b"h"), i64(1, 2))
    hashed = [digest(sized(b"hashes"), each) for each in (b"i7", b"bab")]
    assert [*plain[:2], plain[1][:8] + plain[2][8:], marked, *hashed] == KEYS


@pytest.mark.parametrize(
    "message",
    typing.get_args(messages.Request | messages.Reply | messages.SharedRequest | messages.Notice),
)
def test_every_message_is_described_with_all_its_fields(message):
    [row] = re.findall(rf"^\| `{message.__name__}` \|.*", DOCUMENT, re.MULTILINE)
    assert [name for name in message.__struct_fields__ if f"`{name}`" not in row] == []


def test_every_cause_is_described():
    assert [cause for cause in errors.Cause if f"`{cause}`" not in DOCUMENT] == []


def test_the_limits_are_the_code_s():
    assert (daemon._CLIENT_BLOCKS, daemon._TENANT_BLOCKS) == (2**18, 2**20)
    assert DEFAULT_TIMINGS.authenticate_s == DEFAULT_TIMINGS.stall_s
    limits = {
        "a frame's body": f"{size(frames.MAX_BODY_BYTES)}; {size(packets._MAX_PACKET_BYTES)}",
        "items in an array": messages._MAX_ITEMS,
        "a contract": f"{size(contract.MAX_CONTRACT_BYTES)}; {size(contract.MAX_BLOCK_BYTES)}",
        "keys in a request": messages.MAX_KEYS,
        "contracts in a lookup": f"{messages.MAX_CONTRACTS}; {messages.MAX_LOOKUP_PAIRS:,}",
        "`wait_ms`": messages.MAX_WAIT_MS,
        "one lease": f"`max_lease_bytes`, at most {size(daemon.MAX_LEASE_BYTES)}",
        "held by a holder": f"{daemon._CLIENT_LEASES} leases, 2¹⁸ blocks",
        "held by a tenant": f"{daemon._TENANT_LEASES:,} leases, 2²⁰ blocks",
        "a tenant's holders": f"{MAX_HOLDERS_PER_TENANT}; {MAX_KEYSPACES_PER_TENANT}",
        "a ticket": f"one use, within {DEFAULT_TIMINGS.ticket_ttl_s:g} s; {MAX_TICKETS_PER_OWNER}",
        "lanes for a control connection": lanes.MAX_LANES_PER_CONNECTION,
        "a tenant's remembered mutations": f"{replies.MAX_PER_TENANT:,}",
        "a snapshot": f"{snapshot.MAX_SHARDS} shards; {size(snapshot_text.MAX_TEXT_BYTES)}",
        "authenticated connections": f"{acceptor.MAX_CONNECTIONS:,}",
        "unauthenticated connections": acceptor.MAX_UNAUTHENTICATED,
        "the body of `Hello`": size(control.MAX_HELLO_BYTES),
        "time to authenticate": f"{DEFAULT_TIMINGS.authenticate_s:g} s",
    }
    rows = re.findall(r"^\| (?!What )(.*)", text_of("docs/protocol.md#limits"), re.MULTILINE)
    for (what, limit), row in zip(limits.items(), rows, strict=True):
        assert re.match(rf"{what}[^|]*\| {limit}[;,]? ", row), row
