"""Frames, messages, packets, GPU tickets, contracts, and requests to the HTTP endpoints."""

import functools
import json
import socket
from typing import Any

import msgspec
import trio

from fuzzing import mutations
from fuzzing.parser import Parser
from gpucache import contract
from gpucache.errors import Cause, Fault, InvalidArgument
from gpucache.server.monitoring.http import HttpEndpoints
from gpucache.transport.shared import packets
from gpucache.transport.wire import frames
from gpucache.transport.wire import messages as m
from gpucache.vmm import ticket as vmm_ticket

CONTRACT = contract.EngineBlockContract(
    model="org/model",
    revision="1",
    dtype="float16",
    layers=2,
    kv_heads=2,
    head_dim=16,
    block_tokens=16,
    extra={"order": "NHD"},
)
CONTRACTS = [
    contract.describe(CONTRACT),
    contract.describe(CONTRACT) | {"layer_bytes": [100, 200], "tp_rank": 1, "tp_size": 2},
]
_REQUESTS = [
    b"GET /metrics?x=1 HTTP/1.1\r\nHost: a\r\nAccept: */*\r\n\r\n",
    b"HEAD /healthz HTTP/1.0\r\n\r\n",
    b"GET /readyz HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\nab",
    b"GET /healthz HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nUpgrade: b\r\n\r\n",
]


class NotServed(Exception):
    """An HTTP request got an error status, or no answer."""


def parsers() -> list[Parser]:
    ticket = _example(msgspec.inspect.type_info(vmm_ticket.Ticket)) | {"creator": b"\0gpucache-1"}
    streams = [b"".join(map(_framed, _examples(m.Request)[at : at + 3])) for at in (0, 3, 6)]
    return [
        Parser("frames", _read_frames, Fault, streams, weight=40),
        _of_messages("requests", m.Request),
        _of_messages("replies", m.Reply),
        _of_packets("client-packets", m.SharedRequest),
        _of_packets("server-packets", m.Notice),
        Parser("gpu-tickets", vmm_ticket.read, InvalidArgument, [ticket], _framed, 40),
        Parser("contracts", _read_contract, InvalidArgument, CONTRACTS, mutations.as_json, 30),
        Parser("http", _ask_endpoints, NotServed, _REQUESTS, weight=5),
    ]


def _of_messages(name: str, kinds: Any) -> Parser:
    def parse(body: bytes) -> None:
        message = m.decode(body, kinds)
        assert m.decode(m.encode(message), kinds) == message

    return Parser(name, parse, Fault, _examples(kinds), mutations.as_msgpack, 60)


def _of_packets(name: str, kinds: Any) -> Parser:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    parse = functools.partial(_read_packet, ours, theirs, kinds)
    return Parser(name, parse, Fault, _examples(kinds), _framed, 25)


def _examples(kinds: Any) -> list[Any]:
    """Builds each message from its declaration, so that a new one cannot be forgotten."""
    union: Any = msgspec.inspect.type_info(kinds)
    return [_example(each) for each in union.types]


def _example(kind: Any) -> Any:
    match kind:
        case msgspec.inspect.StructType():
            return {"type": kind.tag} | {each.name: _example(each.type) for each in kind.fields}
        case msgspec.inspect.UnionType():
            return _example(kind.types[0])
        case msgspec.inspect.ListType():
            return [_example(kind.item_type)] * 2
        case msgspec.inspect.BytesType():
            return bytes(range(kind.min_length or min(kind.max_length or 32, 32)))
        case msgspec.inspect.EnumType():
            return list(kind.cls)[-1].value
    plain = {"IntType": 1, "BoolType": True, "StrType": "text"}
    return plain[type(kind).__name__]


def _framed(value: Any) -> bytes:
    body = mutations.as_msgpack(value)
    *start, _ = frames.HEADER.unpack_from(frames.pack(1, m.Status()))
    return frames.HEADER.pack(*start, len(body)) + body


def _read_frames(stream: bytes) -> None:
    reader, half = frames.FrameReader(m.Request), len(stream) // 2
    for piece in (stream[:half], stream[half:]):
        reader.feed(piece)
        while reader.next_frame():
            pass
    if reader.mid_frame:
        raise Fault(Cause.TIMEOUT, "the rest of a frame never came")


def _read_packet(ours: socket.socket, theirs: socket.socket, kinds: Any, packet: bytes) -> None:
    theirs.send(packet)
    packets.receive(ours, kinds)


def _read_contract(encoded: bytes) -> None:
    found = contract.decode(encoded)
    assert contract.decode(contract.encode(found)) == found
    assert json.loads(contract.encode(found))["model"] == found.model


def _ask_endpoints(request: bytes) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(request)
        theirs.shutdown(socket.SHUT_WR)
        endpoints = HttpEndpoints(lambda: b"metrics", lambda: None)
        trio.run(endpoints.serve, ours)
        answer = theirs.recv(4096)
    if not answer.startswith(b"HTTP/1.1 200 "):
        raise NotServed(answer)
