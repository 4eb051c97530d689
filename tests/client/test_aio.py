"""`client.aio` gives what the blocking calls give, and leaves the event loop free."""

import asyncio

import pytest

import gpucache
from gpucache.routing import sharded_client
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.members import stopped
from tests.support.module_server import module_server
from tests.support.servers import eventually

CONTRACT = contract_of(4096)

server = module_server("64MiB")


def test_many_calls_at_once_each_get_their_own_blocks(server):
    async def converse(aio, number):
        keys = chain(CONTRACT, 1 + number % 5, number)
        blocks = blocks_for(CONTRACT, keys)
        assert await aio.lookup(CONTRACT, keys) == 0
        assert await aio.put(CONTRACT, iter(keys), iter(blocks), label="many") == len(keys)
        assert await aio.lookup([CONTRACT], keys) == len(keys)
        assert await aio.get(CONTRACT, keys) == blocks

    async def main(client):
        await asyncio.gather(*(converse(client.aio, number) for number in range(40)))
        assert client.erase("many")
        assert await client.aio.get(CONTRACT, chain(CONTRACT, 1, 0)) == []
        with pytest.raises(gpucache.InvalidArgument, match="32 bytes"):
            await client.aio.get(CONTRACT, [b"short"])

    with server.connect(timeout=60) as client:
        asyncio.run(main(client))


def test_a_cancel_drops_a_waiting_put_and_outlasts_one_that_has_its_buffers(server, monkeypatch):
    monkeypatch.setattr(sharded_client, "CALLS_AT_ONCE", 1)
    monkeypatch.setattr(sharded_client, "MAX_QUEUED_CALLS", 1)
    keys = [chain(CONTRACT, 1, each) for each in ("running", "waiting", "refused")]

    async def main(client):
        def put(keys):
            return asyncio.create_task(client.aio.put(CONTRACT, keys, blocks_for(CONTRACT, keys)))

        with stopped(server):
            running, queue = put(keys[0]), client._resources.shards().calls
            await asyncio.sleep(0)
            eventually(lambda: not queue._jobs)
            waiting = put(keys[1])
            assert await put(keys[2]) == 0
            lookup = asyncio.create_task(client.aio.lookup(CONTRACT, keys[0]))
            for _ in range(3):
                await asyncio.sleep(0.01)
                for each in (running, waiting, lookup):
                    each.cancel()
            await asyncio.wait([waiting, lookup])
            assert not running.done()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert [await client.aio.lookup(CONTRACT, each) for each in keys] == [1, 0, 0]

    with server.connect(timeout=60) as client:
        asyncio.run(main(client))
        assert client.stats.faults["busy"] == 1
