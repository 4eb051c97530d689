"""A client that a test drives one message at a time, and that can break the protocol."""

import contextlib
import itertools
import os
import secrets
import socket

from gpucache.base import linux
from gpucache.contract import encode
from gpucache.errors import Cause, Fault
from gpucache.transport.addresses import Address, bindable
from gpucache.transport.control.tls import SHARD_NAME, Credentials
from gpucache.transport.shared import packets
from gpucache.transport.wire import frames, records
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import TAG_BYTES, Answer, Op, Seal
from tests.support.blocks import blocks_for

TIMEOUT_S = 30  # This limit only keeps a failure from hanging.


def dial(server):
    address = Address.parse(server.address)
    return socket.create_connection((address.host, address.port), TIMEOUT_S)


def dial_unix(server):
    sock = packets.new_socket()
    sock.settimeout(TIMEOUT_S)
    with bindable(server.state_dir / "socket" / "shared.sock") as name:
        sock.connect(name)
    return sock


def until_closed(sock):
    """What the server still sends. Raises TimeoutError if it does not hang up."""
    data = b""
    with contextlib.suppress(ConnectionError):
        while piece := sock.recv(1 << 16):
            data += piece
    return data


def refusal(reply):
    assert isinstance(reply, m.Refused), reply
    return reply.cause


class Wire(contextlib.ExitStack):
    """A control connection. Its lanes and attachments close with it."""

    def __init__(self, server, credentials=None, *, hello=True, client=None):
        super().__init__()
        self.server = server
        self.client = client or secrets.token_bytes(16)
        context = Credentials.at(credentials or server.credentials).context(server_side=False)
        self.socket = self.enter_context(
            context.wrap_socket(dial(server), server_hostname=SHARD_NAME)
        )
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.last_lease = 0
        self._frames = frames.FrameReader(m.Reply)
        self._ids = itertools.count(1)
        if hello:
            self.welcome = self.ask(m.Hello(self.client))
            assert isinstance(self.welcome, m.Welcome), self.welcome
            self.name = f"{self.welcome.identity}/{self.client.hex()}"

    def send(self, request):
        request_id = next(self._ids)
        self.socket.sendall(frames.pack(request_id, request))
        return request_id

    def next_frame(self):
        while (frame := self._frames.next_frame()) is None:
            if not (data := self.socket.recv(1 << 16)):
                raise ConnectionError("the server hung up")
            self._frames.feed(data)
        return frame

    def ask(self, request):
        request_id, frame = self.send(request), self.next_frame()
        assert frame.request_id == request_id, frame
        return frame.message

    def contains(self, contract, keys):
        found = self.ask(m.Lookup([encode(contract)], b"".join(keys)))
        return [bool(found.present[i // 8] >> i % 8 & 1) for i in range(len(keys))]

    def pin(self, contract, keys, **terms):
        self.last_lease += 1
        return self.ask(m.Get(self.last_lease, encode(contract), b"".join(keys), **terms))

    def reserve(self, contract, keys, wait_ms=m.MAX_WAIT_MS, **terms):
        self.last_lease += 1
        fields = (self.last_lease, encode(contract), b"".join(keys))
        return self.ask(m.ReservePut(*fields, wait_ms=wait_ms, **terms))

    def commit(self, count, lease=None):
        return self.ask(m.Commit(self.welcome.generation, lease or self.last_lease, count))

    def release(self, *leases):
        numbers = m.pack_numbers(leases or [self.last_lease])
        return self.ask(m.ReleaseCancel(self.welcome.generation, numbers))

    def put(self, contract, keys, blocks=None):
        """Store blocks that are not stored yet."""
        assert self.reserve(contract, keys).count == len(keys)
        with self.lane() as lane:
            assert lane.write(self.last_lease, blocks or blocks_for(contract, keys)) is Answer.OK
        assert self.commit(len(keys)) == m.Counted(len(keys))

    def get(self, contract, keys):
        if not (count := self.pin(contract, keys).count):
            return []
        with self.lane() as lane:
            blocks = lane.read(self.last_lease, count, contract.block_bytes)
        self.release()
        return blocks

    def lane(self, ticket=None):
        return self.enter_context(RawLane(self.server, ticket or self.ask(m.OpenLane())))

    def attach(self):
        attachment = self.enter_context(RawAttachment(self.server))
        ticket = self.ask(m.Attach())
        assert attachment.redeem(ticket) == m.Attached(ticket.proof)
        return attachment


class RawLane(contextlib.ExitStack):
    """A lane that sends each block as one record."""

    def __init__(self, server, ticket):
        super().__init__()
        self.socket = self.enter_context(dial(server))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(
            records.OPENING.pack(records.LANE_MAGIC, frames.WIRE_VERSION, ticket.ticket)
        )
        self.seal = Seal(ticket.to_server_key).close_small
        self._open = Seal(ticket.to_client_key).open_small

    def request(self, op, lease, count, record_bytes, first=0):
        """Returns a sealed request, without sending it."""
        return self.seal(records.REQUEST.pack(op, lease, first, count, record_bytes))

    def exchange(self, *sent):
        """The server's answer, or None if it hangs up instead."""
        try:
            self.socket.sendall(b"".join(sent))
            return Answer(self.receive(1)[0])
        except ConnectionError:
            return None

    def write(self, lease, blocks, first=0):
        request = self.request(Op.WRITE, lease, len(blocks), len(blocks[0]), first)
        return self.exchange(request, *map(self.seal, blocks))

    def read(self, lease, count, block_bytes, first=0):
        """The blocks, or else what `exchange` gave."""
        answer = self.exchange(self.request(Op.READ, lease, count, block_bytes, first))
        return [self.receive(block_bytes) for _ in range(count)] if answer is Answer.OK else answer

    def receive(self, size_bytes):
        record = b""
        while missing := size_bytes + TAG_BYTES - len(record):
            if not (piece := self.socket.recv(missing)):
                raise ConnectionError("the server hung up")
            record += piece
        return self._open(record)


class RawAttachment(contextlib.ExitStack):
    """The shared path's socket. The FDs that it receives close with it."""

    def __init__(self, server):
        super().__init__()
        self.socket = self.enter_context(dial_unix(server))
        self.notices = []

    def redeem(self, ticket):
        pidfd = linux.pidfd(os.getpid())
        self.callback(os.close, pidfd)
        return self.redeem_with(ticket, pidfd)

    def redeem_with(self, ticket, fd):
        packets.send(self.socket, m.Redeem(ticket.ticket), fd)
        return self.next(m.Attached | m.Refused)[0]

    def tell(self, request):
        packets.send(self.socket, request)

    def want(self, segment):
        """A Handle and its FD, or a Withheld and None."""
        self.tell(m.Want(segment))
        return self.next(m.Handle | m.Withheld)

    def next(self, kinds):
        """The next notice of these kinds, and its FD. All notices are kept in `notices`."""
        while True:
            notice, fd = packets.receive(self.socket, m.Notice)
            if fd is not None:
                self.callback(os.close, fd)
            self.notices.append(notice)
            if isinstance(notice, kinds):
                return notice, fd

    def is_hung_up_on(self):
        try:
            self.next(m.Attached)
        except ConnectionError:
            return True
        except Fault as fault:
            return fault.cause is Cause.UNREACHABLE
        return False


def places(granted):
    """Each block's segment and offset, from the reply to a shared lease."""
    columns = (m.unpack_numbers(each).tolist() for each in (granted.segments, granted.offsets))
    return list(zip(*columns, strict=True))
