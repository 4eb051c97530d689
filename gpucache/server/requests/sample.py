"""Answers `Sample`: what a tenant has stored that is most like a contract. No I/O. Trio thread."""

from gpucache.contract import EngineBlockContract, describe, encode
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Keyspace


def sample(store: MemoryStore, tenant: str, asked: EngineBlockContract) -> tuple[bytes, bytes]:
    """The nearest stored contract in `asked`'s namespace, and a block's key if that is `asked`."""
    wanted = describe(asked)

    def distance(keyspace: Keyspace) -> tuple[bool, bool, int, int]:
        held = describe(keyspace.contract)
        unequal = sum(held[name] != value for name, value in wanted.items())
        return (
            keyspace.contract != asked,
            keyspace.contract.model != asked.model,
            unequal,
            -keyspace.blocks,
        )

    visible = (
        keyspace
        for keyspace in store.contents.keyspaces()
        if keyspace.blocks
        and keyspace.tenant == tenant
        and keyspace.contract.namespace == asked.namespace
    )
    nearest = min(visible, key=distance, default=None)
    if nearest is None:
        return b"", b""
    if nearest.contract != asked:
        return encode(nearest.contract), b""
    return encode(asked), store.contents.first_key(nearest)
