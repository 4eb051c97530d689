"""What a server and its NIXL process tell each other, a packet at a time. Any thread.

Both ends are of one release, so these messages have no version.
"""

import socket
from typing import Any

import msgspec

MAX_RUNS = 1024  # in one `Read`
_MAX_PACKET_BYTES = 128 << 10


class Message(msgspec.Struct, frozen=True, tag=True):
    """The base of all orders and answers."""


class Register(Message, frozen=True):
    """Maps a segment, whose FD comes with it, and registers it. The answer is `Registered`."""

    segment: int
    size_bytes: int
    gpu: str | None  # the label of the GPU that it is on


class Drop(Message, frozen=True):
    """Voids a segment's key, and unmaps it."""

    segment: int


class Learn(Message, frozen=True):
    """Takes in another agent's key, and connects to that agent."""

    key: bytes


class Read(Message, frozen=True):
    """Reads runs of bytes from another agent. It is answered when the last has arrived."""

    agent: str
    on_gpu: bool
    runs: bytes  # three i64 for each: its address here, its address there, and its size


class Registered(Message, frozen=True):
    address: int
    key: bytes  # NIXL's metadata for this segment alone


class Done(Message, frozen=True):
    pass


class Failed(Message, frozen=True):
    why: str


Order = Register | Drop | Learn | Read
Answer = Registered | Done | Failed
ORDERS = msgspec.msgpack.Decoder(tuple[int, Order])
ANSWERS = msgspec.msgpack.Decoder(tuple[int, Answer])


def send(sock: socket.socket, number: int, message: Message, fds: list[int]) -> None:
    socket.send_fds(sock, [msgspec.msgpack.encode((number, message))], fds)


def receive(
    sock: socket.socket, decoder: msgspec.msgpack.Decoder[Any]
) -> tuple[int, Any, list[int]]:
    """Return a number, a message and its FDs. EOFError means that the other end has closed."""
    data, fds, _, _ = socket.recv_fds(sock, _MAX_PACKET_BYTES, 1)
    if not data:
        raise EOFError
    number, message = decoder.decode(data)
    return number, message, fds
