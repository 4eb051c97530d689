import gpucache
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import Answer, Op
from tests.support import server_faults
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.servers import eventually, status

CONTRACT = contract_of()
KEYS = chain(CONTRACT, 4)
BLOCKS = blocks_for(CONTRACT, KEYS)


def test_a_commit_that_overtakes_a_stalled_lane_keeps_the_blocks_before_it(launch):
    server = launch()
    wire = server.wire()
    wire.reserve(CONTRACT, KEYS)
    assert wire.lane().write(1, BLOCKS[:2]) is Answer.OK
    with wire.lane() as stalled:
        request = stalled.request(Op.WRITE, 1, 2, 4096, first=2)
        stalled.socket.sendall(request + stalled.seal(BLOCKS[2]))
        assert wire.contains(CONTRACT, KEYS) == [False] * 4
        status(server)  # by now the lane's request has been read
        assert wire.commit(4) == m.Counted(2)
        assert wire.get(CONTRACT, KEYS) == BLOCKS[:2]
    eventually(lambda: status(server)["leases"] == 0)
    assert wire.get(CONTRACT, KEYS) == BLOCKS[:2]


def test_blocks_go_by_lane_when_a_segment_s_fd_cannot_be_sent(launch):
    server = launch(prepare=server_faults.no_fd_can_be_sent)
    with gpucache.connect(server.address, server.credentials, timeout=30) as client:
        cache = client.cache(CONTRACT)
        assert cache.put(KEYS, BLOCKS) == 4
        assert list(map(bytes, cache.get(KEYS))) == BLOCKS
        assert (client.stats.faults, client.stats.shared_bytes_read) == ({}, 0)
    assert server.errors("shared_path_send")
