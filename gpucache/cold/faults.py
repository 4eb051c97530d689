"""The ways in which an object store, or an object in it, can fail. Any thread."""

from enum import StrEnum


class Trouble(StrEnum):
    """The cause of a ColdFault. These words are in the status report."""

    UNREACHABLE = "unreachable"
    TIMEOUT = "timeout"
    DENIED = "denied"
    THROTTLED = "throttled"
    FAILED = "failed"
    FULL = "full"
    MISSING = "missing"
    TRUNCATED = "truncated"
    CORRUPT = "corrupt"
    OTHER_CLUSTER = "other_cluster"
    OTHER_IDENTITY = "other_identity"  # The pack has another tenant, contract or keys.
    UNKNOWN_KEY = "unknown_key"
    UNKNOWN_VERSION = "unknown_version"
    NOT_DELETED = "not_deleted"


class ColdFault(Exception):
    """A failure of the store or of one object. The server counts it by its `trouble`."""

    def __init__(self, trouble: Trouble, detail: str) -> None:
        super().__init__(detail)
        self.trouble = trouble
