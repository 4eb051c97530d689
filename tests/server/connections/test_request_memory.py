"""Requests that are being read count against the budget, and one tenant cannot take it all."""

from gpucache.memory.budget import MOST_REQUEST_BYTES
from gpucache.transport.wire import frames
from tests.support.blocks import chain, contract_of
from tests.support.server_process import acl
from tests.support.servers import eventually, status


def test_half_sent_frames_take_at_most_half_and_other_tenants_are_served(launch):
    server, contract = launch(config=acl("default", "default") + acl("big", "big")), contract_of()
    wires = [server.wire("big") for _ in range(14)]
    for wire in wires:
        wire.socket.sendall(frames.HEADER.pack(b"GPCC", 1, 9, frames.MAX_BODY_BYTES))
    eventually(lambda: status(server)["budget"]["request_bytes"] > 0.45 * MOST_REQUEST_BYTES)
    assert server.wire().contains(contract, chain(contract, 8192)) == [False] * 8192
    assert status(server)["budget"]["request_bytes"] < 0.55 * MOST_REQUEST_BYTES
    for wire in wires:
        wire.close()
    eventually(lambda: status(server)["budget"]["request_bytes"] < 8192)
