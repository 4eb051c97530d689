"""What a Client must give back: its connections, GPU staging and registered pages."""

import contextlib
import os
import threading
import weakref
from typing import Protocol

from gpucache.client.pages.gpu_copier import GpuCopier
from gpucache.cuda.device import open_device
from gpucache.errors import Fault, InvalidArgument, Unavailable
from gpucache.routing.sharded_client import ShardedClient
from gpucache.transport.network import Sockets


class _Closable(Protocol):
    def close(self) -> None: ...


class Resources:
    """All that one Client holds, kept apart so that the Client's finalizer can close it.

    Any thread may call. A `suspend` that fails is undone. If `resume` or that undoing fails, the
    client stays suspended, and `resume` may be called again. A forked child starts with no staging
    and no registered pages.
    """

    def __init__(self, shards: ShardedClient) -> None:
        self.stats, self.recorder = shards.stats, shards.recorder
        self._shards = shards
        self._closed = False
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._suspended = False
        self._gpus: dict[int, tuple[GpuCopier, GpuCopier]] = {}
        self._pages: weakref.WeakSet[_Closable] = weakref.WeakSet()

    def shards(self) -> ShardedClient:
        if self._closed:
            raise InvalidArgument("this client is closed; connect again")
        return self._shards

    def gpu(self, ordinal: int) -> tuple[GpuCopier, GpuCopier]:
        """Return the device's two copiers, for loads and for saves. The first call makes them."""
        shards = self.shards()
        with self._own_lock():
            if self._suspended:
                raise InvalidArgument("this client is suspended; call its resume() first")
            if ordinal not in self._gpus:
                device = open_device(ordinal)
                try:
                    with contextlib.ExitStack() as undo:
                        loader = undo.enter_context(contextlib.closing(GpuCopier(device)))
                        self._gpus[ordinal] = loader, GpuCopier(device)
                        undo.pop_all()
                except Fault as fault:
                    raise Unavailable(
                        f"no room for staging on GPU {ordinal} ({fault}); call "
                        "client.prepare_gpu() before the engine takes its memory"
                    ) from None
                if isinstance(shards.network, Sockets):
                    shards.network.attachments.warm(device)
            return self._gpus[ordinal]

    def add_pages(self, pages: _Closable) -> None:
        """Have `close` close these pages too, if they still exist by then."""
        with self._own_lock():
            self._pages.add(pages)

    def suspend(self) -> None:
        shards = self.shards()
        with self._own_lock():
            if self._suspended:
                return
            self._suspended, deadline = True, shards.deadline()
            try:
                for copier in self._copiers():
                    copier.suspend(deadline)
                if isinstance(shards.network, Sockets):
                    shards.network.attachments.suspend(deadline)
            except Fault as fault:
                self._resume()
                raise Unavailable(f"cannot suspend: {fault}; wait for its transfers") from None

    def resume(self) -> None:
        self.shards()
        with self._own_lock():
            if self._suspended:
                self._resume()

    def _resume(self) -> None:
        try:
            for copier in self._copiers():
                copier.resume()
        except Fault as fault:
            raise Unavailable(
                f"no room for GPU staging ({fault}); free some, and call resume() again"
            ) from None
        if isinstance(self._shards.network, Sockets):
            self._shards.network.attachments.resume()
        self._suspended = False

    def _copiers(self) -> list[GpuCopier]:
        return [copier for pair in self._gpus.values() for copier in pair]

    def close(self) -> None:
        with self._own_lock():
            pages, copiers = list(self._pages), self._copiers()
        for each in pages:
            each.close()
        self._closed = True
        self._shards.close()
        for copier in copiers:
            copier.close()

    def _own_lock(self) -> threading.Lock:
        if self._pid != os.getpid():  # In a forked child, the lock and the rest are the parent's.
            self._reset()
        return self._lock
