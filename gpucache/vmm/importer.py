"""The importer's end of the shared path, towards a process that shares its own GPU memory."""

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
    """One socket to one creator, for all that this process imports from it.

    `Sharing` calls under its lock. Every failure is a `Fault` that says what is wrong with the
    creator. After a timeout the connection can still be used, because a late answer is recognised
    and dropped. It never reconnects.
    """

    def __init__(self, ticket: Ticket, deadline: Deadline) -> None:
        self._unanswered = 0
        with _as_faults():
            redeemed = m.AttachTicket(ticket.secret, ticket.proof, ticket.creator)
            self._socket = packets.attach(ticket.creator, redeemed, deadline.left_s())

    @contextlib.contextmanager
    def fresh_fd(self, ticket: Ticket, deadline: Deadline) -> Iterator[int]:
        """Give a new FD of the ticket's memory, and wait for it while the creator is suspended.

        Unless the `with` block fails, the creator counts us as a holder until `release`.
        """
        try:
            if (fd := self.ask(ticket, deadline)) is None:
                fd = self._await_resume(ticket, deadline)
            try:
                yield fd
            finally:
                os.close(fd)
        except BaseException:
            self.release(ticket)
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
        """Return an FD for the caller to close, or None if the creator is suspended."""
        with _as_faults():
            self._socket.settimeout(deadline.left_s())
            packets.send(self._socket, m.Want(number_of(ticket.allocation), ticket.gpu))
            self._unanswered += 1
            while True:
                answer, fd = packets.receive(self._socket, m.Handle | m.Refused)
                self._unanswered -= 1
                if not self._unanswered:
                    break
                if fd is not None:  # This answers a request that timed out, and may be out of date.
                    os.close(fd)
        if isinstance(answer, m.Refused):
            if answer.cause is Cause.DRAINING:
                return None
            raise Fault(answer.cause, answer.detail)
        if fd is None:
            raise Fault(Cause.FULL, "its FD did not arrive; raise ulimit -n")
        return fd

    def release(self, ticket: Ticket) -> None:
        """Tell the creator that we have unmapped the ticket's memory."""
        with contextlib.suppress(OSError):  # A creator that has exited need not be told.
            packets.send(self._socket, m.Unmapped(number_of(ticket.allocation)))

    def close(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            packets.send(self._socket, m.Detach())

    def abandon(self) -> None:
        """Close the socket without a word to the creator, as a forked child must."""
        self._socket.close()


@contextlib.contextmanager
def _as_faults() -> Iterator[None]:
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
