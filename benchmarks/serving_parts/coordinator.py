"""Starts the engines, gives each its turn, and records what they report. The main thread."""

import contextlib
import datetime
import functools
import importlib.metadata
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import child
from .caches import CACHES
from .machine import Machine, find_gpu
from .model import ModelChoice
from .process import ChildFailed, ChildProcess
from .results import Column, Run
from .rows import ROWS
from .sizes import GIB, Refusal, Sizes, check_machine, derive, groups

_GPU_RELEASE_S = 30.0


@dataclass(frozen=True, slots=True)
class Request:
    """What the user asked for."""

    model: ModelChoice
    rows_by_cache: dict[str, list[str]]
    sampled_rows: list[str]
    repeats: int
    kv_tokens: int | None
    weight_bytes: int | None
    side_by_side: int
    timeout_s: float
    wait_for: Path | None


class Coordinator:
    """Makes one run. While an engine measures, no other engine starts, works or stops.

    Engines that run side by side take turns at every repeat, so a drift of the machine meets all.
    An engine that fails is recorded and ended, and the others go on. `save` is called after every
    change to the results. No child outlives `run`, however that ends.
    """

    def __init__(
        self, request: Request, machine: Machine, log_path: Path, save: Callable[[Run], None]
    ) -> None:
        self._request = request
        self._machine = machine
        self._log_path = log_path
        self._save = save
        self._caches = {name: CACHES[name] for name in request.rows_by_cache}
        self._children: dict[str, ChildProcess] = {}
        self._started_at = time.monotonic()

    def run(self) -> Run:
        check_machine(self._caches, self._machine)
        self._log_path.write_bytes(b"")
        with contextlib.ExitStack() as stack:
            for name in self._caches:
                self._spawn(stack, name)
            run = self._plan()
            self._save(run)
            for group in groups(self._caches, run.sizes, self._machine, self._request.side_by_side):
                self._run_group(run, group)
            declined = [name for name, column in run.columns.items() if column.unloaded_checks()]
            ours = {name: self._caches[name] for name in declined if self._caches[name].has_server}
            for group in groups(ours, run.sizes, self._machine, self._request.side_by_side):
                self._check_again(stack, run, group)
        return run

    def _spawn(self, stack: contextlib.ExitStack, name: str) -> None:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        process = ChildProcess(name, self._request.model, scratch, self._log_path)
        self._children[name] = stack.enter_context(contextlib.closing(process))

    def _plan(self) -> Run:
        request = self._request
        try:
            model, *_ = [each.receive(request.timeout_s) for each in self._children.values()]
        except ChildFailed as why:
            raise Refusal(f"cannot read the model with vLLM: {why}; see {self._log_path}") from None
        sizes = derive(
            model,
            self._machine,
            self._caches,
            request.kv_tokens,
            request.weight_bytes,
            request.model.shape.kv_tokens,
        )
        asked = [name for name in ROWS if any(name in r for r in request.rows_by_cache.values())]
        fitting = [name for name in asked if ROWS[name].fits(sizes)]
        if not fitting:
            raise Refusal(
                f"no chosen row fits in requests of {sizes.request_tokens} tokens and a room of "
                f"{sizes.kv_tokens}; choose other rows, give --shape small, or raise --kv-tokens "
                "if the model's context allows it"
            )
        return Run(
            started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            gpucache=_gpucache_version(),
            machine=self._machine,
            model=model,
            engine_args=dict(request.model.engine_args),
            sizes=sizes,
            repeats=request.repeats,
            rows={name: ROWS[name].title(sizes) for name in fitting},
            rows_too_long=[name for name in asked if name not in fitting],
            columns={
                name: Column(cache.title, {**cache.options, **cache.environment})
                for name, cache in self._caches.items()
            },
        )

    def _run_group(self, run: Run, group: list[str]) -> None:
        self._await_gpu_memory(run.sizes, group)
        self._say(f"starting {', '.join(group)}")
        rows = {name: self._rows(run, name) for name in group}
        for name in group:
            self._children[name].send(child.Start(run.sizes, rows[name]))
        self._take_turns(run, group, self._await_ready)
        self._await_file()
        self._take_turns(run, group, self._measure_link)
        for row in run.rows:
            names = [name for name in group if row in rows[name]]
            for _ in range(run.repeats):
                self._take_turns(run, names, functools.partial(self._measure, row))
        for row in self._request.sampled_rows:
            names = [name for name in group if row in rows[name] and self._caches[name].has_server]
            self._take_turns(run, names, functools.partial(self._sample, row))
        for name in group:
            run.columns[name].is_complete = True
        self._save(run)
        for name in group:
            self._children[name].ask_to_stop()
        for name in group:
            self._children[name].close(wait=True)

    def _rows(self, run: Run, name: str) -> list[str]:
        return [row for row in self._request.rows_by_cache[name] if row in run.rows]

    def _check_again(self, stack: contextlib.ExitStack, run: Run, group: list[str]) -> None:
        """gpucache declines a hit that it computes faster, and then the check has seen no load.

        `always_load` holds for an engine's whole life, so it needs one that measures nothing.
        """

        def start(name: str, _: Column) -> None:
            self._children[name].receive(self._request.timeout_s)  # This is the model again.
            rows = self._rows(run, name)
            self._children[name].send(child.Start(run.sizes, rows, always_load=True))

        self._say(f"starting {', '.join(group)} with always_load, for the check")
        for name in group:
            self._spawn(stack, name)
        self._await_gpu_memory(run.sizes, group)
        self._take_turns(run, group, start)
        self._take_turns(run, group, self._replace_unloaded_checks)

    def _replace_unloaded_checks(self, name: str, column: Column) -> None:
        ready: child.Ready = self._children[name].receive(self._request.timeout_s)
        self._children[name].close(wait=True)
        unloaded = column.unloaded_checks()
        column.findings = [each for each in column.findings if each not in unloaded]
        column.findings += [replace(e, name=f"{e.name} with always_load") for e in ready.findings]

    def _take_turns(self, run: Run, names: list[str], step: Callable[[str, Column], None]) -> None:
        """Takes one step with each of these engines that has not failed."""
        for name in names:
            column = run.columns[name]
            if column.error is not None:
                continue
            try:
                step(name, column)
            except ChildFailed as why:
                column.error = f"{why}; see {self._log_path.name}"
                self._say(f"{name} failed: {why}")
                self._children[name].close()
            self._save(run)

    def _await_ready(self, name: str, column: Column) -> None:
        ready: child.Ready = self._children[name].receive(self._request.timeout_s)
        column.block_tokens, column.findings = ready.block_tokens, ready.findings
        column.reset_s = ready.reset_s
        self._say(
            f"{name} is ready, and a reset takes it {ready.reset_s:.3f} s", *column.failed_checks()
        )

    def _measure_link(self, name: str, column: Column) -> None:
        if self._caches[name].has_link:
            column.link = self._ask(name, child.MeasureLink())

    def _measure(self, row: str, name: str, column: Column) -> None:
        figures = self._ask(name, child.Measure(row))
        column.repeats.setdefault(row, []).append(figures)
        self._say(f"{name} has measured {row}, repeat {len(column.repeats[row])}")

    def _sample(self, row: str, name: str, column: Column) -> None:
        column.profiles[row] = self._ask(name, child.Sample(row))
        self._say(f"{name} has been sampled in {row}")

    def _ask(self, name: str, order: object) -> Any:
        self._children[name].send(order)
        return self._children[name].receive(self._request.timeout_s)

    def _await_file(self) -> None:
        path, timeout_s = self._request.wait_for, self._request.timeout_s
        give_up_at = time.monotonic() + timeout_s
        while path and not path.exists():
            if time.monotonic() > give_up_at:
                raise Refusal(f"{path} did not appear in {timeout_s:g} s; raise --timeout")
            time.sleep(0.1)

    def _await_gpu_memory(self, sizes: Sizes, group: list[str]) -> None:
        """The driver frees a process's memory some time after the process has ended."""
        need_bytes = sum(sizes.gpu_need_bytes(self._caches[name]) for name in group)
        give_up_at = time.monotonic() + _GPU_RELEASE_S
        while self._machine.gpu and (gpu := find_gpu()) and gpu.free_bytes < need_bytes:
            if time.monotonic() > give_up_at:
                self._say(f"only {gpu.free_bytes / GIB:.1f} GiB of the GPU's memory are free")
                return
            time.sleep(0.2)

    def _say(self, *texts: str) -> None:
        elapsed_s = time.monotonic() - self._started_at
        print(f"{elapsed_s:5.0f} s  {'; '.join(texts)}", file=sys.stderr, flush=True)


def _gpucache_version() -> str | None:
    try:
        return importlib.metadata.version("gpucache")
    except importlib.metadata.PackageNotFoundError:  # It runs from a checkout.
        return None
