"""The server's fixed waits. They are no settings: only tests give other values."""

from dataclasses import dataclass

from gpucache.cold import backlog
from gpucache.cold.format import SETTLE_S


@dataclass(frozen=True, slots=True)
class Timings:
    """A pair is the first and the longest of a pause that doubles."""

    authenticate_s: float = 10.0  # from a new connection to the proof of who it is
    stall_s: float = 10.0  # for a half-sent frame or lane record, or an unread reply
    ticket_ttl_s: float = 10.0
    peer_timeout_s: float = 6.0  # for another member's reply, which may wait 5 s for its cold tier
    stop_grace_s: float = 2.0  # for leases to end after SIGTERM
    access_poll_s: float = 0.5  # between two reads of the config, credentials and revocations
    config_settle_s: float = 2.0  # for which a changed config must stay the same
    audit_window_s: float = 10.0
    cold_start_wait_s: float = 1.0  # so that a small catalog is loaded before the first request
    cold_linger_s: float = backlog.LINGER_S
    cold_sync_pause_s: tuple[float, float] = (1.0, 60.0)
    cold_probe_pause_s: tuple[float, float] = (1.0, 30.0)  # while the store is failing
    cold_delete_retry_s: float = 1.0
    cold_settle_s: float = SETTLE_S


DEFAULT_TIMINGS = Timings()
