"""The steps of a change of membership. No I/O: whoever drives it performs each step.

It may stop after any step. Only `SwapSnapshot` changes the fleet, and a second run finishes what
the first began.
"""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpucache.errors import ConfigError, Unavailable
from gpucache.membership.ownership_table import moved_share
from gpucache.membership.snapshot import Member, Snapshot
from gpucache.membership.snapshot_text import to_text
from gpucache.transport.wire import messages

_FAILURES_NAMED = 3


@dataclass(frozen=True, slots=True)
class ReadDirectory:
    """Answered with the directory's snapshot, or None."""


@dataclass(frozen=True, slots=True)
class AskShards:
    """Answered with why it failed, by name, for each shard that did not send a `Report`."""

    calls: tuple[tuple[Member, messages.Message], ...]


@dataclass(frozen=True, slots=True)
class SwapSnapshot:
    """Answered with whether the directory's compare-and-swap published it."""

    snapshot: Snapshot


@dataclass(frozen=True, slots=True)
class MembershipChange:
    """`before` is None for a new fleet, and equals `after` if the shards were those already.

    `untold` has why, by name, for each shard of `after` that did not confirm that it knows of it.
    """

    before: Snapshot | None
    after: Snapshot
    moved_share: float
    untold: Mapping[str, str] = field(default_factory=dict)


def plan(current: Snapshot | None, shards: Iterable[Member], epoch: int | None) -> MembershipChange:
    """`epoch` is the one that the operator means to publish, if they say."""
    following = current.epoch + 1 if current else 1
    after = Snapshot(following if epoch is None else epoch, shards)
    if current and current.shards == after.shards and epoch in (None, current.epoch):
        return MembershipChange(current, current, 0.0)
    if current and after.epoch < following:
        raise ConfigError(
            f"epoch {after.epoch} is not newer than the published epoch {current.epoch}; look at "
            f"gpucache cluster show, then write epoch = {following}"
        )
    if current and after.epoch > following:  # a first one may go on from a directory that was lost
        raise ConfigError(f"the next epoch is {following}, not {after.epoch}; write that, or none")
    return MembershipChange(current, after, moved_share(current, after) if current else 0.0)


def change_membership(
    shards: Iterable[Member], epoch: int | None = None
) -> Generator[ReadDirectory | AskShards | SwapSnapshot, Any, MembershipChange]:
    change = plan((yield ReadDirectory()), shards, epoch)
    before, after = change.before, change.after
    if before != after:
        refusals = {}
        if before is not None:  # a new fleet has no epoch to leave, and its shards may start later
            text = to_text(before)
            refusals = yield AskShards(
                tuple((each, messages.Fence(each.name, text)) for each in after.shards)
            )
        if refusals or not (yield SwapSnapshot(after)):
            _explain_unless_published((yield ReadDirectory()), change, refusals)
    # They would find it in the directory too. Those that leave are told, so that they empty.
    told = {each.address: each for each in (*(before.shards if before else ()), *after.shards)}
    notice = messages.Publish(to_text(after))
    staying = {each.name for each in after.shards}
    calls = [each for each in told.values() if each in after.shards or each.name not in staying]
    failures = yield AskShards(tuple((each, notice) for each in calls))
    return replace(change, untold={name: why for name, why in failures.items() if name in staying})


def _explain_unless_published(
    current: Snapshot | None, change: MembershipChange, refusals: Mapping[str, str]
) -> None:
    if current == change.after:  # by another operator, or by a swap whose answer was lost
        return
    if current is None or current != change.before or not refusals:
        raise ConfigError(
            f"someone else changed the fleet meanwhile, to epoch {current.epoch if current else 0}"
            ", so this batch was not applied; look at gpucache cluster show, and apply again"
        )
    named = [f"{name} ({why})" for name, why in refusals.items()][:_FAILURES_NAMED]
    more = f" and {len(refusals) - len(named)} more" if len(refusals) > len(named) else ""
    raise Unavailable(
        f"epoch {current.epoch} stands, since the fence failed at {', '.join(named)}{more}; "
        "mend each such shard, or leave it out of the batch"
    )
