"""Both data paths to and from host buffers, beside a plain copy and plain sockets."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gpucache.cli.measuring.workload import TIMEOUT_S, WARM_UP_ROUNDS, Row, Workload, expect_equal
from gpucache.client.block_cache import BlockCache

_SEND_BYTES = 2 << 20
_MOST_STREAMS = 8


def measure(workload: Workload) -> Iterator[Row]:
    content = workload.random_bytes()
    spare = np.ones_like(content)
    with workload.server() as server, _plain_sockets(content, spare) as by_sockets:
        paths: list[tuple[Literal["shared", "tcp"], str, Callable[[], object]]] = [
            ("shared", "memory copy", functools.partial(np.copyto, spare, content)),
            ("tcp", "plain sockets", by_sockets),
        ]
        for path, floor_name, floor in paths:
            gets, puts = (Row(f"{path} {way}", floor_name, workload) for way in ("get", "put"))
            with server.connect(timeout=TIMEOUT_S, data_path=path) as client:
                for _ in range(WARM_UP_ROUNDS + workload.rounds):
                    _one_round(
                        workload, client.cache(workload.contract), content, floor, gets, puts
                    )
            yield from (gets, puts)


def _one_round(
    workload: Workload,
    cache: BlockCache,
    content: NDArray[np.uint8],
    floor: Callable[[], object],
    gets: Row,
    puts: Row,
) -> None:
    chains, found = workload.fresh_chains(), np.ones_like(content)
    blocks, buffers = (list(each.reshape(workload.blocks, -1)) for each in (content, found))
    puts.time(floor, lambda keys: cache.put(keys, blocks), chains)
    gets.time(floor, lambda keys: cache.get_into(keys, buffers), chains[-1:] * len(chains))
    expect_equal(found, content, gets.work)


@contextlib.contextmanager
def _plain_sockets(
    source: NDArray[np.uint8], target: NDArray[np.uint8]
) -> Iterator[Callable[[], None]]:
    """Sends `source` to `target` over as many loopback connections as there are lanes."""
    count = min(_MOST_STREAMS, max(2, len(os.sched_getaffinity(0))))
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(2 * count))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        jobs = []
        for sent, received in zip(
            np.array_split(source, count), np.array_split(target, count), strict=True
        ):
            near = stack.enter_context(socket.create_connection(listener.getsockname()))
            far = stack.enter_context(listener.accept()[0])
            jobs += [(_send, near, sent.data), (_receive, far, received.data)]

        def send_all() -> None:
            for job in [threads.submit(*each) for each in jobs]:
                job.result()

        yield send_all


def _send(sock: socket.socket, data: memoryview) -> None:
    for start in range(0, len(data), _SEND_BYTES):
        sock.sendall(data[start : start + _SEND_BYTES])


def _receive(sock: socket.socket, room: memoryview) -> None:
    while room and (count := sock.recv_into(room[:_SEND_BYTES], 0, socket.MSG_WAITALL)):
        room = room[count:]
