"""The steps of a change of membership. No I/O: the caller performs each step, on its own thread.

A change reads the directory, fences the shards, swaps the snapshot and tells the shards. It may
stop after any step. Only `SwapSnapshot` changes the fleet, and a second run finishes what the first
began.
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
    """The step that reads the directory. Its answer is the snapshot, or None if there is none."""


@dataclass(frozen=True, slots=True)
class AskShards:
    """The step that sends each shard a message.

    Its answer maps the name of each shard that did not reply with a `Report` to the reason.
    """

    calls: tuple[tuple[Member, messages.Message], ...]


@dataclass(frozen=True, slots=True)
class SwapSnapshot:
    """The step that publishes a snapshot by compare-and-swap. Its answer is whether that worked."""

    snapshot: Snapshot


@dataclass(frozen=True, slots=True)
class MembershipChange:
    """The outcome of a change of membership, or of a dry run.

    `before` is None for a new fleet, and equals `after` if the fleet had these shards already.
    `moved_share` is the share of the keys whose owner changes. `untold` maps the name of each shard
    of `after` that did not confirm the new snapshot to the reason.
    """

    before: Snapshot | None
    after: Snapshot
    moved_share: float
    untold: Mapping[str, str] = field(default_factory=dict)


def plan(current: Snapshot | None, shards: Iterable[Member], epoch: int | None) -> MembershipChange:
    """Check a change and work out its outcome. An `epoch` of None stands for the next one."""
    next_epoch = current.epoch + 1 if current else 1
    after = Snapshot(next_epoch if epoch is None else epoch, shards)
    if current and current.shards == after.shards and epoch in (None, current.epoch):
        return MembershipChange(current, current, 0.0)
    if current and after.epoch < next_epoch:
        raise ConfigError(
            f"epoch {after.epoch} is not newer than the published epoch {current.epoch}; look at "
            f"gpucache cluster show, then write epoch = {next_epoch}"
        )
    # A first snapshot may have any epoch, so that a fleet can replace a directory that was lost.
    if current and after.epoch > next_epoch:
        raise ConfigError(f"the next epoch is {next_epoch}, not {after.epoch}; write that, or none")
    return MembershipChange(current, after, moved_share(current, after) if current else 0.0)


def change_membership(
    shards: Iterable[Member], epoch: int | None = None
) -> Generator[ReadDirectory | AskShards | SwapSnapshot, Any, MembershipChange]:
    """Yield each step and take its answer by `send`. The generator returns the outcome."""
    change = plan((yield ReadDirectory()), shards, epoch)
    before, after = change.before, change.after
    if before != after:
        refusals = {}
        # A new fleet needs no fence: it has no epoch to leave, and its shards may start later.
        if before is not None:
            text = to_text(before)
            refusals = yield AskShards(
                tuple((each, messages.Fence(each.name, text)) for each in after.shards)
            )
        if refusals or not (yield SwapSnapshot(after)):
            _explain_unless_published((yield ReadDirectory()), change, refusals)
    # The shards would find the snapshot in the directory anyway, only later. Those that leave are
    # told too, so that they drop their blocks.
    by_address = {
        each.address: each for each in (*(before.shards if before else ()), *after.shards)
    }
    notice = messages.Publish(to_text(after))
    staying = {each.name for each in after.shards}
    calls = [
        each for each in by_address.values() if each in after.shards or each.name not in staying
    ]
    failures = yield AskShards(tuple((each, notice) for each in calls))
    return replace(change, untold={name: why for name, why in failures.items() if name in staying})


def _explain_unless_published(
    current: Snapshot | None, change: MembershipChange, refusals: Mapping[str, str]
) -> None:
    """Raise why the fence or the swap failed, unless the wanted snapshot is published anyway."""
    # Another operator may have published it, or a swap whose answer was lost.
    if current == change.after:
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
