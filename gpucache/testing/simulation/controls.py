"""Lets a dispatcher run with no server around it."""

from gpucache.transport.wire import messages as m


class NoControls:
    """Stands in for the server: its status is empty, and it has no GPU tier and no files."""

    def report(self, flushed_blocks: int | None = None) -> m.Report:
        return m.Report(b"{}")

    def begin_suspension(self, request: m.Suspend | m.Resume) -> None:
        pass

    def revoke(self, revocations: bytes) -> None:
        pass
