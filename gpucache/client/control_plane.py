"""ControlPlane: reads and changes a fleet's membership for an operator. Any thread may call."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpucache.client.connecting import find_credentials, open_shards
from gpucache.errors import Error, Unavailable
from gpucache.membership.change import (
    AskShards,
    MembershipChange,
    ReadDirectory,
    SwapSnapshot,
    change_membership,
    plan,
)
from gpucache.membership.directory import ShardDirectory, published
from gpucache.membership.opening import open_directory
from gpucache.membership.snapshot import Member, Snapshot
from gpucache.transport.wire import messages

_SHARDS_AT_ONCE = 64


class ControlPlane:
    """An operator's access to one fleet's membership. Any thread may call, and calls block.

    `directory` is a snapshot's path or an `etcd://` URL. `credentials` are as for `connect`.

    Publishing the new snapshot is a change's only commit, so after a failure the fleet has either
    the whole old snapshot or the whole new one.
    """

    def __init__(
        self, directory: str | os.PathLike[str], credentials: str | os.PathLike[str] | None = None
    ) -> None:
        self._directory = open_directory(directory)
        self._credentials = credentials

    def snapshot(self) -> Snapshot:
        """Read the snapshot that is published."""
        return published(self._directory)

    def apply_membership(
        self, shards: Iterable[Member], *, epoch: int | None = None, dry_run: bool = False
    ) -> MembershipChange:
        """Make exactly these the fleet's shards, or raise an `Error` that says why not.

        With `epoch`, only as that epoch. If this is interrupted, call it again. A dry run asks
        no shard and changes nothing.
        """
        if dry_run:
            return plan(self._directory.read(), shards, epoch)
        change, answer = change_membership(shards, epoch), None
        while True:
            try:
                step = change.send(answer)
            except StopIteration as end:
                done: MembershipChange = end.value
                return done
            answer = self._perform(step)

    def _perform(self, step: ReadDirectory | AskShards | SwapSnapshot) -> Any:
        if isinstance(step, ReadDirectory):
            return self._directory.read()
        if isinstance(step, AskShards):
            answers = ask_shards(step.calls, self._directory, self._credentials).items()
            return {name: str(each) for name, each in answers if isinstance(each, Error)}
        try:
            return self._directory._publish(step.snapshot)
        except Unavailable as trouble:
            raise Unavailable(
                f"{trouble}. Epoch {step.snapshot.epoch} may or may not be published: apply the "
                "same batch again"
            ) from None


def ask_shards(
    calls: Sequence[tuple[Member, messages.Message]],
    directory: ShardDirectory,
    credentials: str | os.PathLike[str] | None,
) -> dict[str, messages.Report | Error]:
    """Send operators' requests to their shards in parallel.

    Returns, by each shard's name, its status or the error that took its place.
    """

    def ask(call: tuple[Member, messages.Message]) -> messages.Report | Error:
        member, request = call
        try:
            found = find_credentials(credentials, directory.location)
            with contextlib.closing(open_shards(member.address, found)) as server:
                return server.operate(request, messages.Report)
        except Error as why:
            return why

    with ThreadPoolExecutor(_SHARDS_AT_ONCE, "gpucache-operate") as pool:
        return dict(zip((member.name for member, _ in calls), pool.map(ask, calls), strict=True))
