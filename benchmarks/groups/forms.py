"""What verifying costs and what packing gives, between GPU pages and each tier."""

import contextlib
from functools import partial

from gpucache.cuda.device import open_device
from gpucache.measuring.pages import EnginePages, GpuMemory
from gpucache.measuring.rows import Row, in_turns
from gpucache.measuring.workload import TIMEOUT_S, Workload, await_memory
from gpucache.testing import EmbeddedServer
from groups import GIB, MIB, Jobs, Scale
from groups.timeline import timeline

# Each has its values of `verify` and `packed`.
FORMS = {"unverified": (False, False), "verified": (True, False), "packed": (True, True)}


def jobs(scale: Scale) -> Jobs:
    workload = scale.workload(4 * GIB, 2 * MIB, 9)
    with GpuMemory(open_device(0), workload.size_bytes, scale.kv()) as memory:
        yield partial(host_tier, workload, memory)
        yield partial(gpu_tier, scale.workload(4 * GIB, 8 * MIB, 25), memory)


def host_tier(workload: Workload, memory: GpuMemory) -> list[Row]:
    with contextlib.ExitStack() as stack:
        forms = {name: _pages(stack, name, workload, memory) for name in FORMS}
        packed, rounds = forms["packed"], workload.rounds
        saves = {"pinned copy": packed.copy_rate(memory.pinned, memory.content)}
        saves |= {name: each.save for name, each in forms.items()}
        return [
            in_turns("pages to host tier, by form", rounds, saves),
            _loads("host tier to pages", forms, "pinned copy", memory.spare, memory.pinned),
            timeline("timeline of a packed load", packed, packed.next_load),
        ]


def gpu_tier(workload: Workload, memory: GpuMemory) -> list[Row]:
    with contextlib.ExitStack() as stack:
        forms = {name: _pages(stack, name, workload, memory, on_gpu=True) for name in FORMS}
        return [_loads("GPU tier to pages", forms, "device copy", memory.spare, memory.content)]


def _pages(
    stack: contextlib.ExitStack,
    form: str,
    workload: Workload,
    memory: GpuMemory,
    *,
    on_gpu: bool = False,
) -> EnginePages:
    """Each form has a server of its own, so that it evicts only its own blocks."""
    (verify, packed), room = FORMS[form], workload.room_bytes
    server = stack.enter_context(EmbeddedServer(room, room * on_gpu))
    client = stack.enter_context(server.connect(timeout=TIMEOUT_S, verify=verify))
    await_memory(server)
    pages = EnginePages(client, workload, memory, packed=packed)
    if on_gpu:
        pages.promote(server)
    return pages


def _loads(work: str, forms: dict[str, EnginePages], floor: str, target: int, source: int) -> Row:
    last = forms["packed"]
    loads = {floor: last.copy_rate(target, source)} | {n: each.load for n, each in forms.items()}
    row = in_turns(f"{work}, by form", last.workload.rounds, loads)
    last.check(row.work)
    return row
