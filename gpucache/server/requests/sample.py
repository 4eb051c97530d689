"""Answers `Sample`: what a tenant has stored that is most like a contract. No I/O. Trio thread."""

from gpucache.contract import KEY_BYTES, EngineBlockContract, describe, encode
from gpucache.store.blocks import Blocks
from gpucache.store.keyspaces import Shelf


def sample(blocks: Blocks, tenant: str, asked: EngineBlockContract) -> tuple[bytes, bytes]:
    """The nearest stored contract in `asked`'s namespace, and a block's key if that is `asked`."""
    wanted = describe(asked)

    def distance(shelf: Shelf) -> tuple[bool, bool, int, int]:
        held = describe(shelf.contract)
        unequal = sum(held[name] != value for name, value in wanted.items())
        return shelf.contract != asked, shelf.contract.model != asked.model, unequal, -shelf.blocks

    visible = (
        shelf
        for shelf in blocks.shelves
        if shelf.blocks and shelf.tenant == tenant and shelf.contract.namespace == asked.namespace
    )
    nearest = min(visible, key=distance, default=None)
    if nearest is None:
        return b"", b""
    if nearest.contract != asked:
        return encode(nearest.contract), b""
    # Always the first row, so that asking again does not list the shelf.
    row = (blocks.slots.shelf == nearest.id).argmax()
    return encode(asked), blocks.slots.name[row].tobytes()[-KEY_BYTES:]
