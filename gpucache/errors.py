"""The two kinds of exception. Any thread.

An `Error` is a mistake, and reaches the caller. A `Fault` is trouble in operation, such as a slow
server, and the client turns it into a counted miss.
"""

from enum import StrEnum


class Error(Exception):
    """A mistake of the caller or the operator. The message says what is wrong and what to do."""


class InvalidArgument(Error, ValueError):
    """A contract, key, buffer, tensor or page id that cannot be right."""


class ConfigError(Error):
    """A setting, address or file that is missing or wrong."""


class AuthenticationError(Error):
    """The credentials cannot be used, or client and server do not trust each other's."""


class PermissionDenied(Error):
    """The server's ACL does not allow this identity to do this."""


class Unavailable(Error):
    """Something that was asked for by name is not there: a GPU, the shared path, a server."""


class Cause(StrEnum):
    """Why a request got less than it asked for. These words are on the wire and in stats."""

    DENIED = "denied"
    INVALID = "invalid"
    RATE_LIMITED = "rate_limited"
    BUSY = "busy"
    FULL = "full"
    DRAINING = "draining"
    LEASE_LOST = "lease_lost"
    CUT_OFF = "cut_off"
    STALE_EPOCH = "stale_epoch"
    SHARD_BEHIND = "shard_behind"
    NOT_OWNER = "not_owner"
    COLD = "cold"
    UNREACHABLE = "unreachable"
    TIMEOUT = "timeout"
    CORRUPT = "corrupt"
    CANCELLED = "cancelled"
    GPU_FAILED = "gpu_failed"
    UNSUPPORTED = "unsupported"


class Fault(Exception):
    """Trouble that is nobody's mistake, with its `Cause`. Any thread may raise one.

    It never leaves the package: a public call counts it and returns less, or raises an `Error`.
    """

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause

    def without_traceback(self) -> "Fault":
        """Returns a copy to store, or to raise in place of a stored fault.

        A traceback refers to its frames, and they refer to the object that stores the fault. Only
        the garbage collector frees such a cycle, and engines turn it off, so the caller's buffers
        and a dead connection would stay in memory.
        """
        return Fault(self.cause, str(self))


def without_traceback(error: Exception) -> Exception:
    """Returns a fault's copy without its traceback, and any other error as it is."""
    return error.without_traceback() if isinstance(error, Fault) else error


def one_line(text: str) -> str:
    """Escapes control characters, so that a peer's text cannot alter a terminal or a log."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
