"""A loopback TCP relay that can cut, slow and stall connections, and outlives its server."""

import asyncio
import contextlib
import math
import socket
import threading
from collections.abc import Callable, Iterator

_CHUNK_BYTES = 1 << 18


class Relay(contextlib.ExitStack):
    """Forwards each connection made to `address` to `target_port`, on a thread of its own.

    Any thread may call its methods, which take effect on that thread shortly afterwards. When one
    side of a connection fails or ends, the relay closes the other.
    """

    def __init__(self, target_port: int | None = None) -> None:
        super().__init__()
        # This is None while the server is dead, because another process may take its port.
        self.target_port = target_port
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        # This maps the client's side of each connection to the server's side.
        self._links: dict[asyncio.StreamWriter, asyncio.StreamWriter] = {}
        self._kept_open: set[asyncio.StreamWriter] = set()
        self._flowing, self._closing = asyncio.Event(), asyncio.Event()
        self._flowing.set()
        self._bytes_per_s, self._free_at = math.inf, 0.0
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._run, args=[listener], daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self._schedule, self._closing.set)

    @property
    def connections(self) -> int:
        return len(self._links)

    def cut(self) -> int:
        """Aborts both sides of every connection, and returns how many connections there were."""
        count = self.connections
        self._schedule(lambda: _abort(*self._links, *self._links.values()))
        return count

    @contextlib.contextmanager
    def half_open(self) -> Iterator[None]:
        """Aborts the clients' sides at once, and the server's sides when the block ends."""

        def abort_clients() -> None:
            self._kept_open.update(self._links.values())
            _abort(*self._links)

        def abort_server() -> None:
            _abort(*self._kept_open)
            self._kept_open.clear()

        self._schedule(abort_clients)
        try:
            yield
        finally:
            self._schedule(abort_server)

    @contextlib.contextmanager
    def stalled(self) -> Iterator[None]:
        """Holds all bytes back until the block ends. None is lost."""
        self._schedule(self._flowing.clear)
        try:
            yield
        finally:
            self._schedule(self._flowing.set)

    @contextlib.contextmanager
    def slowed(self, bytes_per_s: float) -> Iterator[None]:
        """All connections share this rate until the block ends."""
        self._bytes_per_s = bytes_per_s
        try:
            yield
        finally:
            self._bytes_per_s = math.inf

    def _schedule(self, act: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(act)

    def _run(self, listener: socket.socket) -> None:
        async def serve() -> None:
            server = await asyncio.start_server(self._link, sock=listener, limit=_CHUNK_BYTES)
            await self._closing.wait()
            server.close()
            _abort(*self._links, *self._links.values())
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    async def _link(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        with contextlib.closing(client), contextlib.suppress(OSError):
            if (port := self.target_port) is None:
                return
            from_server, server = await asyncio.open_connection(
                "127.0.0.1", port, limit=_CHUNK_BYTES
            )
            client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._links[client] = server
            await asyncio.gather(self._pump(from_client, server), self._pump(from_server, client))
            del self._links[client]

    async def _pump(self, source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while chunk := await source.read(_CHUNK_BYTES):
                if self._bytes_per_s < math.inf:
                    now = self._loop.time()
                    self._free_at = max(self._free_at, now) + len(chunk) / self._bytes_per_s
                    await asyncio.sleep(self._free_at - now)
                await self._flowing.wait()
                if target.is_closing():
                    break
                target.write(chunk)
                await target.drain()
        await self._flowing.wait()
        if target not in self._kept_open:
            target.close()


def _abort(*ends: asyncio.StreamWriter) -> None:
    for end in ends:
        end.transport.abort()
