"""Conditions that a test cannot bring about from outside a server.

Give one as ServerProcess's `prepare`, and it runs in the server's process before the server does.
"""

import errno
import functools
import os
import resource
import signal
import threading
import time

import trio
import trio.testing

from gpucache.membership import ownership_table
from gpucache.memory import mappings
from gpucache.server import settings
from gpucache.server.access import identity
from gpucache.server.cold_tier import refill
from gpucache.server.cold_tier.calls import Calls
from gpucache.server.cold_tier.intake import Intake
from gpucache.server.cold_tier.writer import Writer
from gpucache.server.daemon import Server
from gpucache.server.error_counts import log
from gpucache.store.contents import Contents
from gpucache.store.memory_store import MemoryStore
from gpucache.store.tiers import tier
from gpucache.transport.shared import packets

FEW_FILES = 128
SKIP_TIME = FINISH_TABLES = signal.SIGUSR2


def clock_skips_on_signal(skip_s=3600):
    """The signal `SKIP_TIME` then moves the event loop's clock ahead."""
    clock = trio.testing.MockClock(rate=1)
    signal.signal(SKIP_TIME, lambda *_: clock.jump(skip_s))
    trio.run = functools.partial(trio.run, clock=clock)


def owner_tables_wait_for_a_signal():
    """No owner table is finished before the signal `FINISH_TABLES`."""
    allowed, draws = threading.Event(), ownership_table._greatest_draws
    signal.signal(FINISH_TABLES, lambda *_: allowed.set())
    ownership_table._table.cache_clear()
    ownership_table._greatest_draws = lambda members: allowed.wait() and draws(members)


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (FEW_FILES, FEW_FILES))


def lax_umask():
    os.umask(0)


def no_fd_can_be_sent():
    usual = packets.send

    def send(sock, message, fd=None):
        if fd is not None:
            raise OSError(errno.ETOOMANYREFS, "Too many references")
        usual(sock, message)

    packets.send = send


def first_segment_fails():
    usual = mappings.create_host

    def fail_once(*_):
        mappings.create_host = usual
        raise OSError(errno.ENOMEM, "planted")

    mappings.create_host = fail_once
    tier._RETRY_AFTER_FAILURE_S = 0.1


def segments_never_come():
    mappings.create_host = lambda *_: time.sleep(3600)


def bug_in_making_segments():
    mappings.create_host = _bug


def bug_in_expiry():
    MemoryStore.expire = _bug


def bug_in_lookups():
    Contents.contains = _bug


def serves_with_any_certificate():
    identity.check_can_serve = settings.check_can_serve = lambda _: None


def cold_writer_hangs_at(step):
    owner = Writer if hasattr(Writer, step) else Intake
    usual = getattr(owner, step)

    async def hang(part, *args):
        if part.queued_blocks if owner is Writer else part.blocks:
            await trio.sleep_forever()
        await usual(part, *args)

    setattr(owner, step, hang)


def cold_timeout_holds_only_for(stages):
    """A call gets a minute more, unless the folder `stages` has a file with its stage's name."""
    usual = Calls.run

    async def run(calls, stage, work, timeouts=1):
        if not (stages / stage).exists():
            timeouts += 60 / calls.timeout_s
        return await usual(calls, stage, work, timeouts)

    Calls.run = run


def two_cold_timeouts():
    usual = Calls.__init__

    def start_with_timeouts(calls, *args):
        usual(calls, *args)
        calls.errors["payload"]["timeout"] = 2

    Calls.__init__ = start_with_timeouts


def logs_a_forged_line():
    forged = "x\n2026 INFO forged\x1b[2J"
    Server._log_start = lambda _: log.warning(forged, exc_info=OSError(forged))


def refill_pieces_in_kilobytes():
    """A chain of a megabyte is then cut as one of a gigabyte is."""
    refill.LEAST_PIECE_BYTES >>= 10
    refill._MOST_PIECE_BYTES >>= 10


def _bug(*_):
    raise RuntimeError("planted")
