"""A loopback TCP relay that can cut and stall, and outlives its server's restarts.

Any thread gives the orders; a thread of its own moves the bytes.
"""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Iterator

_CHUNK_BYTES = 1 << 18


class Relay(contextlib.ExitStack):
    def __init__(self, target_port: int | None = None) -> None:
        super().__init__()
        self.target_port = target_port  # None while the server is dead: its port is anyone's
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        self._links: dict[asyncio.StreamWriter, asyncio.StreamWriter] = {}  # client's: server's
        self._forsaken: set[asyncio.StreamWriter] = set()
        self._flowing, self._closing = asyncio.Event(), asyncio.Event()
        self._flowing.set()
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._run, args=[listener], daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self._order, self._closing.set)

    @property
    def connections(self) -> int:
        return len(self._links)

    def cut(self) -> int:
        """Returns how many connections there were."""
        count = self.connections
        self._order(lambda: _abort(*self._links, *self._links.values()))
        return count

    @contextlib.contextmanager
    def half_open(self) -> Iterator[None]:
        """Cuts the clients off, and lets the server learn of it only afterwards."""

        def forsake() -> None:
            self._forsaken.update(self._links.values())
            _abort(*self._links)

        def tell_server() -> None:
            _abort(*self._forsaken)
            self._forsaken.clear()

        self._order(forsake)
        try:
            yield
        finally:
            self._order(tell_server)

    @contextlib.contextmanager
    def stalled(self) -> Iterator[None]:
        """No byte is lost: all arrive late."""
        self._order(self._flowing.clear)
        try:
            yield
        finally:
            self._order(self._flowing.set)

    def _order(self, act: Callable[[], None]) -> None:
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
                await self._flowing.wait()
                if target.is_closing():
                    break
                target.write(chunk)
                await target.drain()
        await self._flowing.wait()
        if target not in self._forsaken:
            target.close()


def _abort(*ends: asyncio.StreamWriter) -> None:
    for end in ends:
        end.transport.abort()
