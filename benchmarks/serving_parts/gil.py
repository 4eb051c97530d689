"""gpucache's share of the GIL in the engine's process, by py-spy. A child's event loop."""

import asyncio
import os
import re
import shutil
import signal
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import gpucache

from .sizes import Refusal

_SAMPLES_PER_S = 500
_PACKAGE = f"{Path(gpucache.__file__).parent}{os.sep}"
_FRAME = re.compile(r"(?P<function>.*?) \((?P<path>.*?)(:\d+)?\)")


@dataclass(frozen=True, slots=True)
class Profile:
    """Samples of the thread that held the GIL. One is ours if its stack has a frame of gpucache."""

    samples: int
    failed_samples: int  # the stack changed while it was read
    by_entry: dict[str, int]  # ours, by their outermost frame of gpucache: a hook or a thread
    by_frame: dict[str, int]  # ours, by their innermost one

    @property
    def our_samples(self) -> int:
        return sum(self.by_entry.values())


def check_py_spy() -> None:
    if not shutil.which("py-spy"):
        raise Refusal("--gil needs py-spy on PATH; run `pip install py-spy`")


async def sample(pid: int, work: Callable[[], Awaitable[None]]) -> Profile:
    """Samples a process during `work`. It never stops the process, so waits keep their length."""
    with tempfile.NamedTemporaryFile("r") as stacks:
        spy = await asyncio.create_subprocess_exec(
            *("py-spy", "record", "--gil", "--nonblocking", "--full-filenames", "--nolineno"),
            *("--format=raw", f"--rate={_SAMPLES_PER_S}", f"--pid={pid}", "--output", stacks.name),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        assert spy.stdout
        said = b""
        try:
            while b"Sampling process" not in said and not spy.stdout.at_eof():
                said += await spy.stdout.readline()
            if not spy.stdout.at_eof():
                await work()
        finally:
            if spy.returncode is None:
                spy.send_signal(signal.SIGINT)
            said += (await spy.communicate())[0]
        if not (failed := re.search(rb"Errors: (\d+)", said)):
            raise RuntimeError(f"py-spy took no samples: {said.decode(errors='replace')[-500:]}")
        return parse(stacks, int(failed[1]))


def parse(lines: Iterable[str], failed_samples: int) -> Profile:
    """A line of py-spy's raw format is a stack, outermost frame first, and its count."""
    samples, by_entry, by_frame = 0, Counter[str](), Counter[str]()
    for line in lines:
        stack, _, count = line.rpartition(" ")
        samples += int(count)
        ours = [
            f"{frame['path'].removeprefix(_PACKAGE)}: {frame['function']}"
            for frame in map(_FRAME.fullmatch, stack.split(";"))
            if frame and frame["path"].startswith(_PACKAGE)
        ]
        if ours:
            by_entry[ours[0]] += int(count)
            by_frame[ours[-1]] += int(count)
    entries, frames = dict(by_entry.most_common()), dict(by_frame.most_common())
    return Profile(samples, failed_samples, entries, frames)
