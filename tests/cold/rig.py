"""A place for a cold tier, the packs that a test plants there, and servers on it."""

import contextlib
import functools
import itertools
import json
import time

import numpy as np

import gpucache
from gpucache.cold.format import Kind
from gpucache.cold.keyring import Keyring
from gpucache.cold.pack import Contents, Draft
from gpucache.cold.stores.opening import open_adapter
from gpucache.contract import encode
from gpucache.memory.spans import Spans
from gpucache.server.timings import Timings
from gpucache.transport.wire import messages
from tests.support.blocks import blocks_for, contract_of
from tests.support.server_process import ServerProcess
from tests.support.servers import eventually

CONTRACT = contract_of(4096)
QUICK = Timings(
    cold_linger_s=0.02,
    cold_sync_pause_s=(0.2, 0.2),
    cold_probe_pause_s=(0.1, 0.1),
    cold_delete_retry_s=0.05,
)


def soon():
    return time.monotonic() + 60


def draft_of(keyring, keys, contract=CONTRACT, tenant="default", retention_s=86400):
    contents = Contents(
        tenant, encode(contract), contract.block_bytes, b"".join(keys), b"", retention_s
    )
    draft, data = Draft(contents), np.frombuffer(b"".join(blocks_for(contract, keys)), np.uint8)
    draft.fill(Spans.at(data.ctypes.data, len(data)).copy_to)
    draft.seal(keyring)
    return draft


class Place(contextlib.ExitStack):
    """Servers reach it through `proxy`, if it has one. The test itself never does."""

    def __init__(self, home, location, endpoint=None, proxy=None):
        super().__init__()
        self.home, self.location, self.proxy = home, str(location), proxy
        self.key_file = home / "cold.key"
        self.keyring = Keyring.read_or_create(self.key_file)
        self.adapter = open_adapter(self.location, 1 << 40, endpoint)
        self._endpoint = proxy.endpoint if proxy else endpoint
        self._numbers = itertools.count()

    def plant(self, keys, *, keyring=None, manifest=True, **terms):
        draft = draft_of(keyring or self.keyring, keys, **terms)
        draft.put_payload(self.adapter, soon())
        if manifest:
            draft.put_manifest(self.adapter, soon())
        return draft.name

    def names(self, kind):
        return set(self.adapter.list(kind.folder, soon()).objects)

    def objects(self):
        paths = (kind.path(name) for kind in Kind for name in self.names(kind))
        return {path: self.adapter.get(path, 1 << 30, soon()) for path in paths}

    def table(self, **settings):
        own = {"location": self.location, "key_file": str(self.key_file)}
        own |= {"endpoint": self._endpoint} if self._endpoint else {}
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in (own | settings).items())
        return "[cold]\n" + "".join(lines)

    def start(
        self,
        host_memory="16MiB",
        *,
        config="",
        timings=QUICK,
        prepare=None,
        loaded=True,
        **settings,
    ):
        """Each has a state directory of its own."""
        directory = self.home / f"server-{next(self._numbers)}"
        directory.mkdir()
        config += self.table(**settings)
        server = self.enter_context(
            ColdServer(directory, host_memory, config=config, timings=timings, prepare=prepare)
        )
        if loaded:
            server.until(lambda cold: cold["state"] in ("ready", "damaged"))
        return server


class ColdServer(ServerProcess):
    def connect(self, identity="default", timeout=30, **options):
        credentials = self.credentials_of(identity)
        client = gpucache.connect(self.address, credentials, timeout=timeout, **options)
        return self.enter_context(client)

    @functools.cached_property
    def _operator(self):
        return self.wire()

    def status(self):
        return json.loads(self._operator.ask(messages.Status()).json)

    def cold(self):
        return self.status()["cold"]

    def until(self, condition):
        eventually(lambda: condition(self.cold()))

    def failures(self, stage, cause):
        return self.cold()["errors"].get(stage, {}).get(cause, 0)

    def stop(self):
        self.process.terminate()
        assert self.exit_code() == 0, self.log.read_text()
        self.close()


def put(client, keys, contract=CONTRACT):
    assert client.cache(contract).put(keys, blocks_for(contract, keys)) == len(keys)


def hits(client, keys, contract=CONTRACT):
    """How many came back. Each of them is right."""
    found = list(map(bytes, client.cache(contract).get(keys)))
    assert found == blocks_for(contract, keys[: len(found)])
    return len(found)


def holds_nothing(server):
    report = server.status()
    host = report["tiers"]["host"]
    held = (report["leases"], host["filling_bytes"], host["quarantined_bytes"])
    return not any(held) and not report["cold"]["refilling_bytes"]
