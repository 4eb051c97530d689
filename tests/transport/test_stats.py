import uuid

import pytest

import gpucache
from gpucache.contract import encode
from gpucache.transport.wire import frames, messages
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.module_server import module_server
from tests.support.proxy import Proxy, lose

CONTRACT = contract_of(100_000)
PAYLOAD_BYTES = 6 * CONTRACT.block_bytes

server = module_server("64MiB")


def test_payload_is_counted_apart_and_shared_copies_are_not_traffic(server, data_path):
    keys = chain(CONTRACT, 6, uuid.uuid4())
    with server.connect(data_path=data_path) as client:
        cache = client.cache(CONTRACT)
        for _ in range(2):  # The second put moves nothing.
            cache.put(keys, blocks_for(CONTRACT, keys))
            cache.get(keys)
        stats = client.stats
    wire = stats.payload_bytes_sent, stats.payload_bytes_received
    shared = stats.shared_bytes_written, stats.shared_bytes_read
    used, unused = (wire, shared) if data_path == "tcp" else (shared, wire)
    assert (used, unused) == ((PAYLOAD_BYTES, 2 * PAYLOAD_BYTES), (0, 0))
    assert stats.rpcs * frames.HEADER.size < stats.envelope_bytes_sent < 10_000
    assert stats.rpcs * frames.HEADER.size < stats.envelope_bytes_received < 10_000


def test_an_rpc_counts_its_two_frames_and_only_once_it_is_complete(server):
    keys = chain(CONTRACT, 6, uuid.uuid4())
    sent = len(frames.pack(0, messages.Lookup([encode(CONTRACT)], b"".join(keys), wait_ms=5000)))
    received = len(frames.pack(0, messages.Found(b"\0")))

    def traffic():
        stats = client.stats
        return stats.rpcs, stats.envelope_bytes_sent, stats.envelope_bytes_received

    with Proxy(server) as proxy, proxy.connect(data_path="tcp") as client:
        before = traffic()
        client.cache(CONTRACT).lookup(keys)
        complete = (before[0] + 1, before[1] + sent, before[2] + received)
        assert traffic() == complete
        proxy.to_client = lose
        client.cache(CONTRACT).lookup(keys)
        assert traffic() == complete
        assert client.stats.faults == {"unreachable": 1}


def test_a_caller_can_count_a_fault_of_a_known_cause(server, caplog):
    with server.connect() as client:
        for _ in range(2):
            client.count_fault("busy", "two\nlines")
        with pytest.raises(gpucache.InvalidArgument, match="cause must be one of denied"):
            client.count_fault("tired", "")
        assert client.stats.faults == {"busy": 2}
    assert caplog.messages == ["gpucache: two\\nlines; counted as 'busy' in client.stats"]
