"""`gpucache status` for a fleet: a line for each shard."""

import argparse
import json
from collections.abc import Iterator

from gpucache.base.sizes import format_size
from gpucache.cli import operating
from gpucache.cli.operating import Report
from gpucache.cli.status import misses
from gpucache.client.control_plane import ask_shards
from gpucache.errors import Error, Unavailable, one_line
from gpucache.membership.directory import published
from gpucache.membership.opening import open_directory
from gpucache.membership.ownership_table import shares
from gpucache.membership.snapshot import Snapshot
from gpucache.transport.wire import messages


def describe(snapshot: Snapshot) -> Report:
    shards = [
        {"name": each.name, "address": each.address, "weight": each.weight, "share": share}
        for each, share in zip(snapshot.shards, shares(snapshot), strict=True)
    ]
    return {"epoch": snapshot.epoch, "shards": shards}


def ask_fleet(options: argparse.Namespace) -> Report:
    directory = open_directory(operating.directory(options))
    snapshot = published(directory)
    with operating.quiet():
        calls = [(member, messages.Status()) for member in snapshot.shards]
        answers = ask_shards(calls, directory, options.credentials)
    fleet = {"directory": directory.location, **describe(snapshot)}
    for shard in fleet["shards"]:
        answer = answers[shard["name"]]
        if isinstance(answer, Error):
            shard |= {"status": None, "trouble": str(answer)}
        else:
            shard |= {"status": answer, "trouble": _trouble(shard["name"], snapshot, answer)}
    return fleet


def run(options: argparse.Namespace) -> None:
    fleet = ask_fleet(options)
    for line in [json.dumps(fleet)] if options.json else _in_words(fleet):
        print(one_line(line), flush=True)
    if all(shard["status"] is None for shard in fleet["shards"]):
        raise Unavailable(f"no shard answers: {fleet['shards'][0]['trouble']}")


def _trouble(name: str, snapshot: Snapshot, status: Report) -> str | None:
    member = status["membership"]
    if member is None or member["name"] != name:
        return f"that server is not {name}; start it with --membership and --name {name}"
    if member["directory_trouble"]:
        return f"not following: {member['directory_trouble']}"
    if member["epoch"] != snapshot.epoch:
        return f"it is at epoch {member['epoch']}; check its --membership"
    return None


def _in_words(fleet: Report) -> Iterator[str]:
    rows = [["shard", "address", "keys", "blocks", "live", "room", "quarantined", "state"]]
    for shard in fleet["shards"]:
        figures = _figures(shard["status"]) if shard["status"] else ["", "", "", "", "no answer"]
        rows.append([shard["name"], shard["address"], f"{shard['share']:.1%}", *figures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"Epoch {fleet['epoch']} of {fleet['directory']}"
    for row in rows:
        cells = zip(row, "<<>>>>><", widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
    for shard in fleet["shards"]:
        if shard["trouble"]:
            yield f"{shard['name']}: {shard['trouble']}"
    yield from misses.never_hit(shard["status"] for shard in fleet["shards"] if shard["status"])


def _figures(status: Report) -> list[str]:
    sizes = (
        format_size(sum(tier[f"{account}_bytes"] for tier in status["tiers"].values()))
        for account in ("live", "room", "quarantined")
    )
    flags = (status["membership"] or {}) | {"draining": status["draining"]}
    states = [name for name in ("draining", "fenced", "dropping") if flags.get(name)]
    return [f"{status['blocks']:,}", *sizes, ", ".join(states) or "serving"]
