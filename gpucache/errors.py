"""What goes wrong. Mistakes are an `Error` and reach the caller; a `Fault` becomes a miss."""

from enum import StrEnum


class Error(Exception):
    """A mistake of the caller or the operator. The message names the cause and the cure."""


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


class Fault(Exception):
    """Trouble that is nobody's mistake. It never leaves the package."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause

    def without_traceback(self) -> "Fault":
        """A copy to keep, or to raise in place of one that is kept.

        A traceback holds its frames, and they hold the keeper. That cycle would leave the caller's
        buffers and a dead connection to the collector, which engines turn off.
        """
        return Fault(self.cause, str(self))


def without_traceback(error: Exception) -> Exception:
    """`Fault.without_traceback`, for what may be another kind of error."""
    return error.without_traceback() if isinstance(error, Fault) else error


def one_line(text: str) -> str:
    """With control characters spelled out, so that nobody's text can steer a terminal or a log."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
