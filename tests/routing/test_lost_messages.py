"""A connection breaks at the worst moment, and the server does not notice."""

import pytest

from gpucache.transport.control.connection import Control
from gpucache.transport.wire import messages
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.module_server import module_server
from tests.support.proxy import Proxy, lose, once
from tests.support.servers import eventually, status

CONTRACT = contract_of(4096)
KEYS = chain(CONTRACT, 8)
BLOCKS = blocks_for(CONTRACT, KEYS)


server = module_server("64MiB", config="[leases]\nseconds = 3600")


@pytest.mark.parametrize("way", ["to_server", "to_client"])
@pytest.mark.parametrize("kind", ["Get", "ReleaseCancel", "ReservePut", "Commit"])
def test_a_lease_is_given_back_whichever_message_is_lost(server, data_path, kind, way, monkeypatch):
    with Proxy(server) as proxy, proxy.connect(data_path=data_path, timeout=30) as client:
        cache, ask, asked = client.cache(CONTRACT), Control.ask, []
        is_read = kind in ("Get", "ReleaseCancel")
        if is_read:
            cache.put(KEYS, BLOCKS)
        else:
            cache.invalidate(KEYS)

        def ask_and_lose(control, request, *terms):
            if not isinstance(request, getattr(messages, kind)):
                return ask(control, request, *terms)
            if not asked:
                setattr(proxy, way, once(lose))
            answer = ask(control, request, *terms)
            asked.append(request)
            return answer

        monkeypatch.setattr(Control, "ask", ask_and_lose)
        if kind == "ReleaseCancel":
            assert cache.get(KEYS) == BLOCKS
            eventually(lambda: len(asked) == 2)
            assert asked[0] == asked[1]
            assert client.stats.faults == {}
        else:
            assert not (cache.get(KEYS) if is_read else cache.put(KEYS, BLOCKS))
            assert client.stats.faults == {"unreachable": 1}
        report = eventually(lambda: (now := status(server))["leases"] == 0 and now)
        assert proxy.links[0].half_open
        stored = len(KEYS) if is_read or (kind, way) == ("Commit", "to_client") else 0
        assert cache.lookup(KEYS) == stored
        assert len(asked) == (2 if kind == "ReleaseCancel" else 1)  # Nothing else is retried.
        host = report["tiers"]["host"]
        accounts = host["live_bytes"], host["filling_bytes"], host["quarantined_bytes"]
        assert accounts == (stored * CONTRACT.block_bytes, 0, 0)
        assert cache.put(KEYS, BLOCKS) == len(KEYS)
        assert cache.get(KEYS) == BLOCKS
        if data_path == "shared":
            assert client.stats.payload_bytes_received == 0
