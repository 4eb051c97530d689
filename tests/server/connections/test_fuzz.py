"""Seeded nonsense. The `launch` fixture fails a test whose server counted a bug."""

import json
import random

import msgpack

from gpucache.contract import encode
from gpucache.errors import Cause, Fault
from gpucache.transport.wire import frames
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import Answer
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.server_process import acl
from tests.support.servers import eventually, status

CONTRACTS = [contract_of(size) for size in (4096, 50_000, 300_000)]
KEYS = chain(CONTRACTS[0], 40)
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**63 - 1,
    1.5,
    float("nan"),
    "",
    "\x1b[2J",
    "\U0001f600" * 999,
    [],
]


def odd_contract(rng):
    fields = json.loads(encode(CONTRACTS[0]))
    odd = [*ODD_VALUES, 2**30, 10**400, "\ud800", [2**30], [[1]], {"a": 10**400}, {"a": "\ud800"}]
    fields[rng.choice([*fields, "block_bytes", "self"])] = rng.choice(odd)
    return json.dumps(fields if rng.random() < 0.9 else rng.choice(odd)).encode()


def odd_request(rng, wire):
    contract = odd_contract(rng) if rng.random() < 0.3 else encode(rng.choice(CONTRACTS))
    keys = b"".join(rng.choices(KEYS, k=rng.choice([0, 1, 2, 5, 60])))
    keys += b"x" * (rng.random() < 0.03)
    wire.last_lease += 1
    new, old = wire.last_lease, max(0, wire.last_lease - rng.randrange(8))
    terms = {"shared": rng.random() < 0.5, "follows": old}
    leases = m.pack_numbers([-1, *range(max(0, old - 20), old)]) + b"x" * (rng.random() < 0.1)
    return rng.choice(
        [
            m.Lookup([contract, encode(CONTRACTS[1])], keys),
            m.Get(rng.choice([new, new, old]), contract, keys, **terms),
            m.ReservePut(new, contract, keys, wait_ms=rng.choice([0, 5]), **terms),
            m.ReservePut(new, contract, keys, wait_ms=rng.choice([0, 5]), **terms),
            m.Commit(wire.welcome.generation, old, rng.choice([0, 1, 1, 2, 2**63 - 1])),
            m.ReleaseCancel(wire.welcome.generation, leases),
            m.Invalidate(contract, keys[:64]),
            rng.choice([m.Status(), m.Attach(), m.Drain(False), m.CutOff("\0")]),
        ]
    )


def test_the_decoder_gives_a_message_or_a_fault_whatever_it_is_fed():
    rng, token, outcomes = random.Random(1), bytes(16), set()
    samples = [
        m.Hello(token),
        m.Lookup([b"a", b"b"], KEYS[0]),
        m.ReservePut(1, b"a", KEYS[0]),
        m.Commit(token, 1, 2),
        m.CutOff("someone"),
    ]
    for _ in range(20_000):
        body = bytearray(m.encode(rng.choice(samples)))
        if rng.random() < 0.3:
            fields = msgpack.unpackb(body)
            odd = [*ODD_VALUES, {}, b"", 2**64 - 1, msgpack.ExtType(1, b""), msgpack.Timestamp(1)]
            fields[rng.choice([*fields, b"type", 1])] = rng.choice(odd)
            body = msgpack.packb(fields)
        else:
            for _ in range(rng.randint(1, 3)):
                at = rng.randrange(len(body))
                body[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        try:
            outcomes.add(type(m.decode(bytes(body), m.Request)))
        except Fault as fault:
            assert str(fault).isprintable()
            outcomes.add(fault.cause)
    assert outcomes == {Cause.CORRUPT, *map(type, samples)}


def test_frames_are_the_same_however_the_stream_is_cut():
    rng, reader, got = random.Random(1), frames.FrameReader(m.Request), []
    sent = [m.Get(number, b"c", rng.randbytes(rng.randrange(99))) for number in range(200)]
    stream = b"".join(frames.pack(1, each) for each in sent)
    while stream:
        cut = rng.randrange(1, 300)
        reader.feed(stream[:cut])
        stream = stream[cut:]
        got += [frame.message for frame in iter(reader.next_frame, None)]
    assert got == sent
    assert not reader.mid_frame


def test_any_run_of_requests_is_answered_and_leaves_nothing_held(launch):
    server = launch("2MiB", config=acl("default", "ann") + acl("bob", "bob"))
    rng, wires, seen = random.Random(1), [server.wire(), server.wire("bob")], set()
    wires[0].attach()
    for _ in range(100):
        wire = rng.choice(wires)
        asked = {wire.send(odd_request(rng, wire)) for _ in range(10)}
        answered = [wire.next_frame() for _ in asked]
        assert {frame.request_id for frame in answered} == asked
        seen |= {type(frame.message) for frame in answered}
        # The tenant "bob" has no mapping, so it must read only what it wrote.
        bob, contract, keys = wires[1], rng.choice(CONTRACTS[:2]), rng.choices(KEYS, k=3)
        positions = m.unpack_numbers(bob.reserve(contract, keys, wait_ms=5).positions)
        if blocks := blocks_for(contract, [keys[each] for each in positions]):
            with bob.lane() as lane:
                assert lane.write(bob.last_lease, blocks) is Answer.OK
            bob.commit(len(blocks))
        got = bob.get(contract, keys)
        assert got == blocks_for(contract, keys[: len(got)])
        seen.add(len(got))
    assert seen >= {m.Found, m.Granted, m.Counted, m.Report, m.Refused, 3}
    for wire in wires:
        wire.close()
    eventually(lambda: status(server)["holder_count"] == 1)
    wire = server.wire()
    eventually(lambda: wire.release() and wire.reserve(CONTRACTS[2], KEYS).count == 6)
    assert status(server)["errors"] == {}
