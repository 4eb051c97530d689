"""Hosts in network namespaces of their own, joined by a switch that can lose packets."""

import contextlib
import ctypes
import fcntl
import os
import random
import select
import shutil
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


class Switch(contextlib.ExitStack):
    """Carries IP packets between its hosts and nowhere else. A test sets `loss` and `cut`."""

    def __init__(self, names):
        super().__init__()
        self.addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, 1)}
        self.loss, self.cut, self.lost = 0.0, set(), 0
        self._threads = {name: ThreadPoolExecutor(1) for name in names}
        self._over = threading.Event()

    def __enter__(self):
        with contextlib.ExitStack() as opening:
            for thread in self._threads.values():
                opening.enter_context(thread)
            devices = {}
            for name in self._threads:
                try:
                    devices[name] = self.on(name, _enter_namespace, self.addresses[name])
                except (OSError, subprocess.CalledProcessError) as why:
                    pytest.skip(f"a network namespace with a TUN device cannot be made: {why}")
                opening.callback(os.close, devices[name])
            opening.enter_context(ThreadPoolExecutor(1)).submit(self._carry, devices)
            opening.callback(self._over.set)
            self.push(opening.pop_all())
        return self

    def on(self, name, work, *args, **options):
        """Runs `work` on that host. The threads and processes that it starts are there too."""
        return self._threads[name].submit(work, *args, **options).result()

    def _carry(self, devices):
        names = {fd: name for name, fd in devices.items()}
        by_address = {socket.inet_aton(each): name for name, each in self.addresses.items()}
        rng = random.Random(0)
        while not self._over.is_set():
            for fd in select.select(list(names), [], [], 0.05)[0]:
                packet = os.read(fd, 1 << 16)
                target = by_address.get(packet[16:20]) if packet[0] >> 4 == 4 else None
                if target is None or frozenset((names[fd], target)) in self.cut:
                    continue
                if rng.random() < self.loss:
                    self.lost += 1
                else:
                    os.write(devices[target], packet)


def _enter_namespace(address):
    """Moves this thread alone into a new namespace, and returns its one device."""
    if not shutil.which("ip"):
        raise OSError("there is no ip command")
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(os.strerror(ctypes.get_errno()))
    fd = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", b"wire", _TUN_WITHOUT_HEADER))
    for words in ("link set lo up", f"addr add {address}/24 dev wire", "link set wire mtu 9000 up"):
        subprocess.run(["ip", *words.split()], check=True)
    return fd
