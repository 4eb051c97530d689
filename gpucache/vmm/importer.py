"""The importer's end of the shared path, towards a process that shares its own GPU memory.

One thread at a time.
"""

import contextlib
import os
import time
from collections.abc import Iterator

from gpucache.base.deadline import Deadline
from gpucache.errors import Cause, Fault
from gpucache.transport.shared import packets
from gpucache.transport.wire import messages as m
from gpucache.vmm.ticket import Ticket, number_of

_RETRY_S = 0.01


class CreatorConnection:
    """One socket to one creator, for all that this process imports from it."""

    def __init__(self, ticket: Ticket, deadline: Deadline) -> None:
        self._unanswered = 0
        with _explained():
            redeemed = m.AttachTicket(ticket.secret, ticket.proof, ticket.creator)
            self._socket = packets.attach(ticket.creator, redeemed, deadline.left_s())

    @contextlib.contextmanager
    def fresh_fd(self, ticket: Ticket, deadline: Deadline) -> Iterator[int]:
        """Waits while the creator is suspended. Unless the block fails, we are then a holder."""
        try:
            if (fd := self.ask(ticket, deadline)) is None:
                fd = self._await_resume(ticket, deadline)
            try:
                yield fd
            finally:
                os.close(fd)
        except BaseException:
            self.let_go(ticket)
            raise

    def _await_resume(self, ticket: Ticket, deadline: Deadline) -> int:
        try:
            while True:
                time.sleep(_RETRY_S)
                if (fd := self.ask(ticket, deadline)) is not None:
                    return fd
        except Fault as fault:
            if fault.cause is Cause.TIMEOUT:
                raise Fault(Cause.TIMEOUT, "its creator is suspended; have it resume") from None
            raise

    def ask(self, ticket: Ticket, deadline: Deadline) -> int | None:
        """An FD for the caller to close, or None if the creator is suspended."""
        with _explained():
            self._socket.settimeout(deadline.left_s())
            packets.send(self._socket, m.Want(number_of(ticket.allocation), ticket.gpu))
            self._unanswered += 1
            while True:
                answer, fd = packets.receive(self._socket, m.Handle | m.Refused)
                self._unanswered -= 1
                if not self._unanswered:
                    break
                if fd is not None:  # it came too late, and its backing may be gone by now
                    os.close(fd)
        if isinstance(answer, m.Refused):
            if answer.cause is Cause.DRAINING:
                return None
            raise Fault(answer.cause, answer.detail)
        if fd is None:
            raise Fault(Cause.FULL, "its FD did not arrive; raise ulimit -n")
        return fd

    def let_go(self, ticket: Ticket) -> None:
        with contextlib.suppress(OSError):  # a creator that is gone waits for nobody
            packets.send(self._socket, m.Unmapped(number_of(ticket.allocation)))

    def close(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            packets.send(self._socket, m.Detach())

    def abandon(self) -> None:
        self._socket.close()


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    gone = "its creator has exited, or is another user's or in another network namespace"
    try:
        yield
    except TimeoutError:
        raise Fault(Cause.TIMEOUT, "its creator did not answer in time") from None
    except ConnectionError:
        raise Fault(Cause.UNREACHABLE, gone) from None
    except OSError as error:
        raise Fault(Cause.UNREACHABLE, f"its creator cannot be reached: {error}") from None
    except Fault as fault:
        if fault.cause is Cause.DENIED:
            raise Fault(fault.cause, f"its creator {fault}") from None
        raise Fault(fault.cause, gone if fault.cause is Cause.UNREACHABLE else str(fault)) from None
