"""The creator's end of the shared path, in a process that shares GPU memory of its own.

It speaks the messages that a server's shared path does, on an abstract unix socket. One thread
accepts connections, and each importer has a thread that answers it.
"""

import contextlib
import hmac
import os
import secrets
import select
import socket
import struct
import threading
import time
from dataclasses import dataclass, field

from gpucache.base.deadline import Deadline
from gpucache.cuda.allocations import Allocation
from gpucache.errors import Cause, Fault
from gpucache.memory.exports import ExportCache
from gpucache.memory.mappings import GpuMapping
from gpucache.transport.shared import packets
from gpucache.transport.wire import messages as m
from gpucache.vmm.ticket import Ticket, number_of

MAX_IMPORTERS = 1024
_STALL_S = 10.0
_CREDENTIALS = struct.Struct("3i")


@dataclass(slots=True, eq=False)
class _Importer:
    """One connected process, and the numbers of the allocations that it may have mapped."""

    socket: socket.socket
    pid: int
    pidfd: int | None = None
    held: set[int] = field(default_factory=set)

    def close(self) -> None:
        self.socket.close()
        pidfd, self.pidfd = self.pidfd, None
        if pidfd is not None:
            os.close(pidfd)


class Creator:
    """Gives FDs to the holders of its tickets, and knows which of them may still map what.

    `Sharing` calls under its lock, and the Creator's own threads run until the process ends. An
    importer that fails or breaks the protocol loses only its own connection. It counts as holding
    an allocation until it says that it has unmapped it, or its pidfd shows that it has died.
    """

    def __init__(self, exports: ExportCache) -> None:
        self.name = f"\0gpucache-vmm-{secrets.token_hex(16)}".encode()
        self._secret, self._proof = secrets.token_bytes(16), secrets.token_bytes(16)
        self._exports = exports
        self._changed = threading.Condition()
        self._offered: dict[int, Allocation] = {}
        self._importers: set[_Importer] = set()
        with contextlib.ExitStack() as undo:
            self._listener = undo.enter_context(packets.new_socket())
            self._listener.bind(self.name)
            self._listener.listen(MAX_IMPORTERS)
            threading.Thread(target=self._accept, name="vmm-creator", daemon=True).start()
            undo.pop_all()

    def offer(self, mapping: GpuMapping) -> Ticket:
        allocation = mapping.allocation
        self._offered[number_of(allocation.id)] = allocation
        self._exports.offer(number_of(allocation.id), mapping.export)
        where = (self.name, self._secret, self._proof)
        return Ticket(*where, allocation.id, allocation.size_bytes, mapping.device.uuid)

    def withdraw(self, allocation: Allocation) -> None:
        """Stop giving the allocation out. Importers that have mapped it keep it."""
        self._exports.drop(number_of(allocation.id))
        self._offered.pop(number_of(allocation.id), None)

    def await_importers(self, deadline: Deadline) -> None:
        """Wait until each importer has unmapped all that is on offer, or has died."""
        with self._changed:
            while late := [e.pid for e in self._importers if not e.held.isdisjoint(self._offered)]:
                try:
                    self._changed.wait(deadline.left_s())
                except Fault:
                    raise Fault(
                        Cause.TIMEOUT,
                        f"process {', '.join(map(str, sorted(late)))} still maps our memory; "
                        "have it suspend too, or close its buffers",
                    ) from None

    def abandon(self) -> None:
        """Close a forked child's copies of the parent's sockets."""
        self._listener.close()
        for importer in self._importers:
            importer.close()

    def _accept(self) -> None:
        while True:
            try:
                sock, _ = self._listener.accept()
            except OSError:  # The process is out of FDs, which may pass.
                time.sleep(0.05)
                continue
            peer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, uid, _ = _CREDENTIALS.unpack(peer)
            importer = _Importer(sock, pid)
            with self._changed, contextlib.suppress(RuntimeError):  # No thread may be left.
                # An abstract socket has no file mode, so this check keeps other users out.
                if uid in (0, os.geteuid()) and len(self._importers) < MAX_IMPORTERS:
                    threading.Thread(
                        target=self._serve, args=[importer], name="vmm-importer", daemon=True
                    ).start()
                    self._importers.add(importer)
                    continue
            sock.close()

    def _serve(self, importer: _Importer) -> None:
        try:
            with contextlib.suppress(OSError, Fault):
                self._admit(importer)
                self._answer_requests(importer)
            # An importer whose socket has closed may still map our memory. Only its death proves
            # that it does not.
            if importer.held and importer.pidfd is not None:
                with contextlib.suppress(OSError):
                    importer.socket.shutdown(socket.SHUT_RDWR)
                _await_any(importer.pidfd)
        finally:
            with self._changed:
                self._importers.remove(importer)
                importer.close()
                self._changed.notify_all()

    def _admit(self, importer: _Importer) -> None:
        importer.socket.settimeout(_STALL_S)
        request, importer.pidfd = packets.receive(importer.socket, m.Redeem)
        if not hmac.compare_digest(request.ticket, self._secret):
            refusal = "the ticket is unknown"
        elif not packets.is_pidfd(importer.pidfd):
            refusal = "no pidfd arrived with the ticket; raise the creator's ulimit -n"
        else:
            packets.send(importer.socket, m.Attached(self._proof))
            return
        packets.send(importer.socket, m.Refused(Cause.DENIED, refusal))
        raise Fault(Cause.DENIED, refusal)

    def _answer_requests(self, importer: _Importer) -> None:
        assert importer.pidfd is not None
        while importer.pidfd not in _await_any(importer.socket.fileno(), importer.pidfd):
            request, fd = packets.receive(importer.socket, m.Want | m.Unmapped | m.Detach)
            if fd is not None:
                os.close(fd)
            if isinstance(request, m.Want):
                self._send_fd(importer, request.segment)
                continue
            with self._changed:
                self._changed.notify_all()
                if isinstance(request, m.Detach):
                    importer.held.clear()
                    return
                importer.held.discard(request.segment)

    def _send_fd(self, importer: _Importer, number: int) -> None:
        try:
            with self._exports.pinned(number) as fd:
                with self._changed:
                    importer.held.add(number)
                allocation = self._offered[number]
                handle = m.Handle(number, allocation.size_bytes, True, allocation.id)
                packets.send(importer.socket, handle, fd)
        except Fault as fault:
            packets.send(importer.socket, m.Refused(fault.cause, str(fault)))


def _await_any(*fds: int) -> set[int]:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return {fd for fd, _ in poller.poll()}
