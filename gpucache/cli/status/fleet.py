"""`gpucache status` for a fleet: a line for each shard, and then the sums over them."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from rich.console import Console, RenderableType

from gpucache.base.sizes import format_size
from gpucache.cli import operating
from gpucache.cli.screen import show, table, text
from gpucache.cli.status import cold, misses, tenants
from gpucache.client.control_plane import ask_shards
from gpucache.errors import Error, Unavailable, one_line
from gpucache.membership.directory import published
from gpucache.membership.opening import open_directory
from gpucache.membership.ownership_table import shares
from gpucache.membership.snapshot import Snapshot
from gpucache.transport.wire import messages
from gpucache.transport.wire.status import Status, from_report


@dataclass(frozen=True, slots=True)
class ShardAnswer:
    """A shard's status, if it answered, and what is wrong with the shard, if anything is."""

    name: str
    status: Status | None
    trouble: str | None
    report: messages.Report | None = None  # as it came, with any keys of a later release


@dataclass(frozen=True, slots=True)
class FleetAnswer:
    directory: str
    snapshot: Snapshot
    shards: list[ShardAnswer]  # in the snapshot's order

    @property
    def reports(self) -> dict[str, Status]:
        """Those of the shards that answered, by name."""
        return {each.name: each.status for each in self.shards if each.status}

    @property
    def title(self) -> str:
        return f"Epoch {self.snapshot.epoch} of {self.directory}"


def describe(snapshot: Snapshot) -> dict[str, Any]:
    """The snapshot as `--json` prints it."""
    shards = [
        {"name": each.name, "address": each.address, "weight": each.weight, "share": share}
        for each, share in zip(snapshot.shards, shares(snapshot), strict=True)
    ]
    return {"epoch": snapshot.epoch, "shards": shards}


def ask_fleet(options: argparse.Namespace) -> FleetAnswer:
    directory = open_directory(operating.directory(options))
    snapshot = published(directory)
    with operating.quiet():
        calls = [(member, messages.Status()) for member in snapshot.shards]
        answers = ask_shards(calls, directory, options.credentials)
    shards = [_read(member.name, snapshot, answers[member.name]) for member in snapshot.shards]
    return FleetAnswer(directory.location, snapshot, shards)


def run(options: argparse.Namespace) -> None:
    fleet = ask_fleet(options)
    for line in [_as_json(fleet)] if options.json else _shard_lines(fleet):
        print(one_line(line), flush=True)
    if not fleet.reports:
        raise Unavailable(f"no shard answers: {fleet.shards[0].trouble}")
    if not options.json:
        console = Console()
        for section in (_hits, _cold, _misses):
            if parts := list(section(fleet.reports)):
                show(console, ["", *parts])
    if options.check:
        _check(fleet)


def why_not_serving(status: Status) -> str | None:
    is_left_out = status.membership and status.membership.is_left_out
    return status.not_ready or ("its fleet's snapshot does not name it" if is_left_out else None)


def not_applied(status: Status) -> Iterator[str]:
    """What the server's files say, and it does not follow."""
    for kind, why in status.security.trouble.items():
        yield f"The {'config' if kind == 'reload' else kind} did not load: {why}"
    if names := ", ".join(status.security.needs_restart):
        yield f"These settings wait for a restart: {names}"


def _check(fleet: FleetAnswer) -> None:
    reasons = {each.name: _why_it_fails(each, fleet.snapshot.epoch) for each in fleet.shards}
    if failing := {name: why for name, why in reasons.items() if why}:
        name, why = next(iter(failing.items()))
        raise Unavailable(f"{len(failing)} of {len(fleet.shards)} shards fail; {name}: {why}")


def _why_it_fails(shard: ShardAnswer, epoch: int) -> str | None:
    """A shard that cannot read the directory for now serves, and so passes, until it is behind."""
    member = shard.status and shard.status.membership
    if shard.status and member and member.name == shard.name and member.epoch >= epoch:
        return why_not_serving(shard.status)
    return shard.trouble


def _read(name: str, snapshot: Snapshot, answer: messages.Report | Error) -> ShardAnswer:
    if isinstance(answer, Error):
        return ShardAnswer(name, None, str(answer))
    status = from_report(answer)
    return ShardAnswer(name, status, _trouble(name, snapshot, status), answer)


def _trouble(name: str, snapshot: Snapshot, status: Status) -> str | None:
    member = status.membership
    if member is None or member.name != name:
        return f"that server is not {name}; start it with --membership and --name {name}"
    if member.directory_trouble:
        return f"not following: {member.directory_trouble}"
    if member.epoch != snapshot.epoch:
        return f"it is at epoch {member.epoch}; check its --membership"
    return None


def _as_json(fleet: FleetAnswer) -> str:
    described = {"directory": fleet.directory, **describe(fleet.snapshot)}
    for entry, shard in zip(described["shards"], fleet.shards, strict=True):
        entry |= {
            "status": shard.report and json.loads(shard.report.json),
            "trouble": shard.trouble,
        }
    summed = tenants.summed(fleet.reports.values())
    described["hit_rate"] = tenants.hit_rate(summed.values())
    return json.dumps(described | {"tenants": msgspec.to_builtins(summed)})


def _shard_lines(fleet: FleetAnswer) -> Iterator[str]:
    rows = [["shard", "address", "keys", "blocks", "live", "room", "quarantined", "hit", "state"]]
    members = zip(fleet.snapshot.shards, shares(fleet.snapshot), fleet.shards, strict=True)
    for member, share, shard in members:
        figures = _figures(shard.status) if shard.status else [""] * 5 + ["no answer"]
        rows.append([member.name, member.address, f"{share:.1%}", *figures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield fleet.title
    for row in rows:
        cells = zip(row, "<<>>>>>><", widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
    for shard in fleet.shards:
        if shard.trouble:
            yield f"{shard.name}: {shard.trouble}"
        if shard.status:
            yield from (f"{shard.name}: {line}" for line in not_applied(shard.status))


def _hits(reports: Mapping[str, Status]) -> Iterator[RenderableType]:
    summed = tenants.summed(reports.values())
    if (rate := tenants.hit_rate(summed.values())) is not None:
        by_tier = sum((Counter(each.hit_blocks) for each in summed.values()), Counter[str]())
        asked = sum(each.asked_blocks for each in summed.values())
        tiers = "".join(f", {count / asked:.1%} from {tier}" for tier, count in by_tier.items())
        yield text(f"The fleet hit {rate:.1%} of {asked:,} blocks asked for{tiers}")
    yield from tenants.section(summed)


def _cold(reports: Mapping[str, Status]) -> Iterator[RenderableType]:
    """The shards share one store, and two of them know each block, so nothing is added up."""
    tiers = {name: each.cold for name, each in reports.items() if each.cold}
    if not tiers:
        return
    yield text(f"Cold tier {', '.join(dict.fromkeys(each.location for each in tiers.values()))}")
    rows = (
        (
            *(name, each.state, f"{each.blocks:,}", f"{each.hit_blocks:,}"),
            *map(format_size, (each.refilled_bytes, each.written_bytes, each.queued_bytes)),
        )
        for name, each in tiers.items()
    )
    yield table(["shard", "state"], ["blocks", "hits", "refilled", "written", "queued"], rows)
    for name, each in tiers.items():
        yield from (text(f"{name}: {line.strip()}", style) for line, style in cold.troubles(each))


def _misses(reports: Mapping[str, Status]) -> Iterator[RenderableType]:
    return (text(line, "yellow") for line in misses.explain_shards(reports.values()))


def memory_of(status: Status) -> dict[str, int]:
    """The bytes that a line of a table shows, summed over the tiers."""
    tiers = status.tiers.values()
    return {
        "live": sum(tier.live_bytes for tier in tiers),
        "room": sum(tier.room_bytes for tier in tiers),
        "quarantined": sum(tier.quarantined_bytes for tier in tiers),
    }


def _figures(status: Status) -> list[str]:
    flags = {"draining": status.draining}
    if member := status.membership:
        flags |= {"fenced": member.fenced, "dropping": member.dropping}
        flags["no member"] = status.peers is None
    state = ", ".join(name for name, is_set in flags.items() if is_set) or "serving"
    rate, sizes = tenants.hit_rate(status.tenants.values()), memory_of(status).values()
    hit = "" if rate is None else f"{rate:.1%}"
    return [f"{status.blocks:,}", *map(format_size, sizes), hit, state]
