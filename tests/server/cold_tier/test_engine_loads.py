"""What an engine learns of cold blocks, and what they cost its other loads."""

import numpy as np

from gpucache import Source
from gpucache.client.transfer_queue import LOADS_AT_ONCE
from tests.cold.rig import CONTRACT, put
from tests.support.blocks import blocks_for, chain


def test_a_lookup_says_where_each_block_would_come_from(directory, data_path):
    keys = chain(CONTRACT, 6, "located")
    directory.plant(keys[2:5])
    client = directory.start().connect(data_path=data_path)
    put(client, keys[1:3])
    warm = Source.SHARED if data_path == "shared" else Source.TCP
    expected = [Source.ABSENT, warm, warm, Source.COLD, Source.COLD, Source.ABSENT]
    assert list(client.locate_async([CONTRACT], keys).result()) == expected
    assert client.contains_async([CONTRACT], keys).result() == list(map(bool, expected))


def test_loads_that_wait_for_a_stalled_store_hold_up_no_other(bucket):
    cold = [chain(CONTRACT, 2, f"cold {n}") for n in range(2 * LOADS_AT_ONCE)]
    warm = [chain(CONTRACT, 2, f"warm {n}") for n in range(2)]
    for keys in cold:
        bucket.plant(keys)
    client, chains = bucket.start().connect(), [*cold, *warm]
    for keys in warm:
        put(client, keys)
    memory = np.zeros((2 * len(chains), CONTRACT.block_bytes), np.uint8)
    pages = client.cache(CONTRACT).register([memory], page_axis=0)
    requests = [(keys, [2 * n, 2 * n + 1]) for n, keys in enumerate(chains)]
    bucket.proxy.spoil("HEAD", "payloads", "stall")
    *waiting, in_their_batch = pages.load_batch(requests[:-1])
    assert in_their_batch.result() == pages.load(*requests[-1]).result() == 2
    assert not any(load.done() for load in waiting)
    bucket.proxy.heal()
    assert list(map(bytes, memory[-4:])) == blocks_for(CONTRACT, warm[0] + warm[1])


def test_a_batch_brings_cold_blocks_too(directory):
    chains = [chain(CONTRACT, 3, name) for name in "abc"]
    directory.plant(chains[0][1:])
    directory.plant(chains[2])
    client = directory.start().connect()
    put(client, chains[0][:1] + chains[1])
    memory = np.zeros((9, CONTRACT.block_bytes), np.uint8)
    pages = client.cache(CONTRACT).register([memory], page_axis=0)
    loads = pages.load_batch((keys, range(3 * n, 3 * n + 3)) for n, keys in enumerate(chains))
    assert [load.result() for load in loads] == [3, 3, 3]
    assert list(map(bytes, memory)) == blocks_for(CONTRACT, [k for keys in chains for k in keys])
