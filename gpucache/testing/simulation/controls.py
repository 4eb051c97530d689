"""Lets a dispatcher run with no server around it."""

from concurrent.futures import Future

import numpy as np

from gpucache.membership.snapshot import Snapshot
from gpucache.membership.snapshot_text import from_text
from gpucache.store.types import OnVerdicts, Suspects
from gpucache.transport.wire import messages as m


class NoControls:
    """Stands in for the server: its status is empty, and it has no GPU tier and no files."""

    def report(self, flushed_blocks: int | None = None) -> m.Report:
        return m.Report(b"{}")

    def begin_suspension(self, request: m.Suspend | m.Resume) -> None:
        pass

    def revoke(self, revocations: bytes) -> None:
        pass

    def find_damage(self, suspects: Suspects, then: OnVerdicts) -> None:
        """It has no blocks' bytes either, so none is damaged."""
        then(np.zeros(len(suspects.crcs), np.bool_), 0.0)

    def read_snapshot(self, text: bytes) -> Future[Snapshot]:
        snapshot: Future[Snapshot] = Future()
        snapshot.set_result(from_text(text, "the snapshot"))
        return snapshot
