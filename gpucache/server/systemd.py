"""Tells systemd how the service is doing, if systemd started it. See sd_notify(3). Trio thread."""

import os
import socket

import trio

from gpucache.server.error_counts import log


def notify(state: str) -> None:
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sock:
        try:
            sock.sendto(state.encode(), "\0" + path[1:] if path[0] == "@" else path)
        except OSError as error:
            log.warning("cannot tell systemd %s: %s", state, error)


async def feed_watchdog() -> None:
    """Runs on the trio thread, so that systemd restarts a server whose loop hangs."""
    period_us = os.environ.get("WATCHDOG_USEC", "")
    while period_us.isdecimal() and int(period_us):
        notify("WATCHDOG=1")
        await trio.sleep(int(period_us) / 1e6 / 4)
