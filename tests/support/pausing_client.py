"""A client process that waits, with half of a transfer's blocks moved, for a line on stdin."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import gpucache
from gpucache.base import linux
from gpucache.transport.shared.attachment import Places
from gpucache.transport.tcp.lanes import Lanes
from tests.support.blocks import blocks_for, chain, contract_of

CONTRACT = contract_of(256 << 10)
KEYS = chain(CONTRACT, 8, "paused")
_SYS_PIDFD_SEND_SIGNAL = 424


class PausingClient:
    def __init__(self, server, data_path, call, launcher=()):
        arguments = [server.address, server.credentials, data_path, call]
        self._process = subprocess.Popen(
            [*launcher, sys.executable, "-m", __name__, *arguments],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._pidfd = linux.pidfd(int(self._process.stdout.readline()))

    def send(self, number):
        linux.syscall(_SYS_PIDFD_SEND_SIGNAL, self._pidfd, number, 0, 0)

    def resume(self):
        """Returns the paused call's count, whether its bytes were right, and a later call's."""
        self.send(signal.SIGCONT)
        return json.loads(self._process.communicate("\n")[0])

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        with contextlib.suppress(ProcessLookupError):
            self.send(signal.SIGKILL)
        os.close(self._pidfd)
        self._process.__exit__(*failure)


def _pause_midway(path):
    whole = path.move

    def move(self, grant, first, memory, deadline):
        path.move = whole
        blocks = memory.size_bytes // grant.block_bytes // 2
        middle = blocks * grant.block_bytes
        assert whole(self, grant, first, memory.window(0, middle), deadline) == blocks
        print(os.readlink("/proc/self"), flush=True)  # our id as the test sees it
        sys.stdin.readline()
        rest = memory.window(middle, memory.size_bytes)
        return blocks + whole(self, grant, first + blocks, rest, deadline)

    path.move = move


def _main(address, credentials, data_path, call):
    _pause_midway(Places if data_path == "shared" else Lanes)
    blocks = blocks_for(CONTRACT, KEYS)
    with gpucache.connect(address, credentials, data_path=data_path, timeout=120) as client:
        cache = client.cache(CONTRACT)
        if call == "put":
            count, right = cache.put(KEYS, blocks), True
        else:
            got = cache.get(KEYS)
            count, right = len(got), got == blocks[: len(got)]
        later = chain(CONTRACT, 2, uuid.uuid4())
        # One call may be spent on learning that it was cut off.
        stored = max(cache.put(later, blocks_for(CONTRACT, later)) for _ in range(2))
        print(json.dumps({"count": count, "right": right, "later": stored}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
