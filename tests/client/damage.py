"""Alters a server's blocks through a mapping, as a faulty engine could."""

import contextlib
import mmap
import os

from gpucache.base import packing
from gpucache.transport.wire import messages as m
from tests.support.wire import Wire, places


@contextlib.contextmanager
def stored(server, contract, keys):
    """Gives a writable view of each block as it is stored."""
    with Wire(server) as wire, contextlib.ExitStack() as stack:
        attachment, views = wire.attach(), []
        granted = wire.pin(contract, keys, shared=True, held=True, packing=packing.VERSION)
        assert granted.count == len(keys)
        forms = m.unpack_bits(granted.packed, len(keys))
        for (segment, offset), is_packed in zip(places(granted), forms, strict=True):
            handle, fd = attachment.want(segment)
            stack.callback(os.close, fd := os.open(f"/proc/self/fd/{fd}", os.O_RDWR))
            memory = stack.enter_context(mmap.mmap(fd, handle.size_bytes))
            size_bytes = packing.stored_bytes(contract.block_bytes, is_packed)
            views.append(stack.enter_context(memoryview(memory)[offset : offset + size_bytes]))
        yield views
        wire.release()
        attachment.tell(m.Detach())


def flip(server, contract, key, at=4099):
    with stored(server, contract, [key]) as (block,):
        block[at] ^= 4
