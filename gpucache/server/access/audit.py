"""The audit log: denials, operators' calls and changes of access, a JSON object a line.

The trio thread makes the records, and a worker thread appends them.
"""

import contextlib
import datetime
import json
import os
from collections import Counter
from pathlib import Path

import msgspec
import trio

from gpucache.errors import Cause, ConfigError
from gpucache.server.error_counts import ErrorCounts
from gpucache.transport.wire import messages as m

FORMAT = 1
MAX_OF_ONE_SUBJECT = 20  # in a window
MAX_OF_ONE_EVENT = 500
ROTATE_AT_BYTES = 32 << 20
_MAX_UNWRITTEN = 10_000
_MAX_TEXT_CHARS = 300


class Audit:
    """Queues records and writes them. Only the trio thread calls it, except for `check`.

    A worker thread writes to `path` if that is set, and otherwise to `own_path`, which it rotates.
    After a failed write the records stay queued. Records past a limit are dropped, and their number
    is recorded at the end of the window.
    """

    def __init__(
        self, own_path: Path, path: Path | None, errors: ErrorCounts, window_s: float
    ) -> None:
        self._window_s = window_s
        self.path = path
        self._own_path = own_path
        self._errors = errors
        self._unwritten: list[str] = []
        self._more = trio.Event()
        self._by_subject: Counter[tuple[str, object]] = Counter()
        self._by_event: Counter[str] = Counter()
        self._suppressed: Counter[str] = Counter()

    def check(self, path: Path | None) -> None:
        """Raises ConfigError if the log could not be written there. Any thread."""
        try:
            os.close(_open(path or self._own_path))
        except OSError as error:
            raise ConfigError(
                f"cannot write the audit log {path or self._own_path}: {error.strerror}; "
                "set another audit_log"
            ) from None

    def request(self, identity: str, address: str, request: m.Request, reply: object) -> None:
        """Records a request if it was denied, or was an operator's call."""
        cause = reply.cause if isinstance(reply, m.Refused) else None
        if cause is not Cause.DENIED and not isinstance(request, m.Operation | m.Erase):
            return
        call = type(request).__name__
        fields: dict[str, object] = {"identity": identity, "address": address, "call": call}
        if isinstance(request, m.Operation | m.Erase):
            # Bytes are keys, contracts, tokens and whole files: none of them belongs here. Nor does
            # a label's hash, against which a reader could test a guess.
            given = (msgspec.structs.asdict(request) | {"label": None}).items()
            fields["arguments"] = {k: _cut(v) for k, v in given if isinstance(v, str | int | float)}
        if isinstance(reply, m.Refused):
            fields["refused"] = reply.cause.value
            if cause is Cause.DENIED:  # Other refusals may quote a file that was sent.
                fields["why"] = reply.detail
        # The call is part of the subject, so that polling cannot crowd out an operator's drain.
        self.record("denied" if cause is Cause.DENIED else "operation", (identity, call), **fields)

    def record(self, event: str, subject: object, /, **fields: object) -> None:
        """Queues a record, unless this window already has too many of the event or the subject."""
        if (
            self._by_subject[event, subject] >= MAX_OF_ONE_SUBJECT
            or self._by_event[event] >= MAX_OF_ONE_EVENT
            or len(self._unwritten) >= _MAX_UNWRITTEN
        ):
            self._suppressed[event] += 1
            return
        self._by_subject[event, subject] += 1
        self._by_event[event] += 1
        self._add(event, fields)

    async def keep(self) -> None:
        try:
            while True:
                with trio.move_on_after(self._window_s):
                    while True:
                        await self._more.wait()
                        await self._write()
                self._end_window()
                await self._write()
        finally:
            self._end_window()
            await self._write()

    def _end_window(self) -> None:
        if self._suppressed:
            self._add("suppressed", {"counts": dict(self._suppressed)})
        for counts in (self._by_subject, self._by_event, self._suppressed):
            counts.clear()

    def _add(self, event: str, fields: dict[str, object]) -> None:
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        record = {"format": FORMAT, "time": time, "event": event}
        # All but printable ASCII is escaped, so that nobody's text can begin a line.
        line = json.dumps(record | {name: _cut(value) for name, value in fields.items()})
        self._unwritten.append(f"{line}\n")
        self._more.set()

    async def _write(self) -> None:
        self._more = trio.Event()
        if not (count := len(self._unwritten)):
            return
        try:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._append, "".join(self._unwritten).encode())
        except OSError as error:  # They are tried again at the next record or window.
            self._errors.note("audit_log", error)
        else:
            del self._unwritten[:count]

    def _append(self, data: bytes) -> None:
        """Opens the file each time, so that logrotate may move it. Worker thread."""
        if (path := self.path) is None:
            path = self._own_path
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_size >= ROTATE_AT_BYTES:
                    path.replace(f"{path}.1")
        with open(_open(path), "ab") as file:
            file.write(data)


def _open(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)


def _cut(value: object) -> object:
    return value[:_MAX_TEXT_CHARS] if isinstance(value, str) else value
