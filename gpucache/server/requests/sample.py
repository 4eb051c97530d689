"""Answers `Sample`: what a tenant has stored that is most like a contract. No I/O. Trio thread."""

from gpucache.contract import KEY_BYTES, EngineBlockContract, describe, encode
from gpucache.store.blocks import Blocks
from gpucache.store.keyspaces import Keyspace


def sample(blocks: Blocks, tenant: str, asked: EngineBlockContract) -> tuple[bytes, bytes]:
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
        for keyspace in blocks.keyspaces
        if keyspace.blocks
        and keyspace.tenant == tenant
        and keyspace.contract.namespace == asked.namespace
    )
    nearest = min(visible, key=distance, default=None)
    if nearest is None:
        return b"", b""
    if nearest.contract != asked:
        return encode(nearest.contract), b""
    # The answer is always the first row, so that repeated calls cannot list the keys.
    row = (blocks.slots.keyspace == nearest.id).argmax()
    return encode(asked), blocks.slots.name[row].tobytes()[-KEY_BYTES:]
