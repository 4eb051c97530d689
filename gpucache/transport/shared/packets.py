"""The shared path's unix socket: each packet is one frame and at most one FD. Any thread."""

import contextlib
import hmac
import os
import socket
from array import array
from typing import Any

from gpucache.base import linux
from gpucache.errors import Cause, Fault
from gpucache.transport.wire import frames
from gpucache.transport.wire.messages import Attached, AttachTicket, Message, Redeem, Refused

_MAX_PACKET_BYTES = 4096


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def attach(name: str | bytes, ticket: AttachTicket, timeout_s: float) -> socket.socket:
    """Connect, redeem the ticket, and check that the other end is the server that issued it."""
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(new_socket())
        sock.settimeout(timeout_s)
        sock.connect(name)
        pidfd = linux.pidfd(os.getpid())
        try:
            send(sock, Redeem(ticket.ticket), pidfd)
        finally:
            os.close(pidfd)
        answer, stray_fd = receive(sock, Attached | Refused)
        if stray_fd is not None:
            os.close(stray_fd)
        if isinstance(answer, Refused):
            raise Fault(Cause.DENIED, f"refused to attach us: {answer.detail}")
        if not hmac.compare_digest(answer.proof, ticket.proof):
            raise Fault(Cause.DENIED, "is not that server's socket")
        undo.pop_all()
    return sock


def is_pidfd(fd: int | None) -> bool:
    kinds = ("anon_inode:[pidfd]", "pidfd:")
    return fd is not None and os.readlink(f"/proc/self/fd/{fd}").startswith(kinds)


def send(sock: socket.socket, message: Message, fd: int | None = None) -> None:
    rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [fd]))]
    sock.sendmsg([frames.pack(0, message)], rights, socket.MSG_NOSIGNAL)


def receive(sock: socket.socket, kinds: Any) -> tuple[Any, int | None]:
    """Return a message and the FD that came with it, which the caller must close."""
    fds = array("i")
    room = socket.CMSG_LEN(fds.itemsize)
    data, ancillary, _, _ = sock.recvmsg(_MAX_PACKET_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    for level, kind, packed in ancillary:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            fds.frombytes(packed)
    try:
        if not data:
            raise Fault(Cause.UNREACHABLE, "the shared path's socket was closed")
        reader = frames.FrameReader(kinds)
        reader.feed(data)
        frame = reader.next_frame()
        if frame is None or reader.mid_frame:
            raise Fault(Cause.CORRUPT, "a packet is not one whole frame")
        return frame.message, fds.pop() if fds else None
    finally:
        for fd in fds:
            os.close(fd)
