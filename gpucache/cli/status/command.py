"""`gpucache status`, and its sections for one server."""

import argparse
import datetime
from collections.abc import Iterator

from rich.console import Console, RenderableType

from gpucache.base.sizes import format_size
from gpucache.cli import arguments, operating
from gpucache.cli.screen import show, table, text
from gpucache.cli.status import cold, fleet, misses, tenants, watch
from gpucache.errors import InvalidArgument, Unavailable
from gpucache.transport.wire import messages
from gpucache.transport.wire.status import Status, from_report

_ACCOUNTS = ("room", "allocated", "live", "filling", "quarantined", "free")


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_server_flags(parser)
    form = parser.add_mutually_exclusive_group()
    arguments.add_json_flag(form)
    form.add_argument("--watch", action="store_true", help="show rates live, until Ctrl-C")
    parser.add_argument(
        "--check", action="store_true", help="exit with 1 unless every shard serves"
    )


def run(options: argparse.Namespace) -> None:
    if options.watch and options.check:
        raise InvalidArgument("--check looks once, and --watch never ends; give one of them")
    if options.watch:
        watch.run(options)
    if operating.directory_named(options) is not None:
        fleet.run(options)
        return
    with operating.connected(options) as shards:
        reply = shards.operate(messages.Status(), messages.Report)
    if options.json:
        print(reply.json.decode(), flush=True)  # as it came, with any keys of a later release
    else:
        _print(from_report(reply))
    if options.check and (why := fleet.why_not_serving(from_report(reply))):
        raise Unavailable(f"the server does not serve: {why}")


def _print(report: Status) -> None:
    console = Console()
    for section in (
        _server,
        _memory,
        _sizing,
        _cold,
        _peers,
        _tenants,
        _contracts,
        _holders,
        _trouble,
    ):
        parts = list(section(report))
        if parts and section is not _server:
            console.print()
        show(console, parts)


def _server(report: Status) -> Iterator[RenderableType]:
    uptime = datetime.timedelta(seconds=int(report.uptime_s))
    yield text(f"gpucache {report.version} at {report.address}, up {uptime}", "bold")
    if member := report.membership:
        yield text(
            f"Shard {member.name} of {member.directory}: epoch {member.epoch}, "
            f"{member.share:.1%} of the keys; {member.dropped_blocks:,} blocks dropped with "
            "their slots"
        )
        if member.is_left_out:
            yield text("The snapshot does not name it; see gpucache cluster apply", "yellow")
        if member.directory_trouble:
            yield text(f"Not following: {member.directory_trouble}", "yellow")
    yield from (text(line, "yellow") for line in fleet.not_applied(report))
    if report.draining:
        yield text("Draining: new leases are refused until gpucache cluster drain --undo", "yellow")
    yield text(
        f"{report.blocks:,} blocks, {report.evicted_blocks:,} evicted; {report.leases:,} leases"
    )
    if report.packed_blocks:
        yield text(
            f"{report.packed_blocks:,} blocks are packed, so memory holds "
            f"{report.packing_ratio:.2f} times as much"
        )
    if report.damaged_blocks:
        yield text(f"{report.damaged_blocks:,} damaged blocks were dropped", "red")
    if report.gpus:
        yield text(
            f"GPU tier {report.suspension.phase}: {report.promoted_blocks:,} blocks "
            f"promoted, {report.demoted_blocks:,} demoted"
        )
    if failure := report.suspension.failure:
        yield text(f"The last suspend or resume failed: {failure}", "yellow")


def _memory(report: Status) -> Iterator[RenderableType]:
    rows = (
        (
            name,
            *map(
                format_size,
                (tier.room_bytes, tier.allocated_bytes, *tier.bytes_by_state().values()),
            ),
        )
        for name, tier in report.tiers.items()
    )
    yield table(["tier"], _ACCOUNTS, rows)
    budget = report.budget
    yield text(
        f"Budget: blocks {format_size(budget.host_bytes)}, "
        f"index {format_size(budget.index_bytes)} of {format_size(budget.index_limit_bytes)}, "
        f"staging {format_size(budget.staging_bytes)} of "
        f"{format_size(budget.staging_limit_bytes)}, carriers {format_size(budget.carrier_bytes)}, "
        f"requests {format_size(budget.request_bytes)} of "
        f"{format_size(budget.request_limit_bytes)}; "
        f"{format_size(budget.headroom_at_start_bytes)} was free at the start"
    )
    limit = report.cgroup_limit_bytes
    yield text(
        f"Kernel: {format_size(report.resident_bytes)} resident, of which segments "
        f"{format_size(report.host_kernel_bytes)}; the cgroup's limit is "
        f"{'unset' if limit is None else format_size(limit)}"
    )
    for gpu in report.gpus:
        if gpu.free_bytes is not None and gpu.tracked_bytes is not None:
            tracked, free, total = map(
                format_size, (gpu.tracked_bytes, gpu.free_bytes, gpu.total_bytes)
            )
            yield text(
                f"Driver: {gpu.tier} has {tracked} of {gpu.name} ({gpu.uuid}), where "
                f"{free} of {total} is free"
            )


def _sizing(report: Status) -> Iterator[RenderableType]:
    if sizing := report.sizing:
        yield text(f"Memory gave {sizing.hit_rate:.1%} of {sizing.asked_blocks:,} blocks asked for")
        estimates = (
            f"{e.hit_rate:.1%} with {format_size(e.memory_bytes)}" for e in sizing.estimates
        )
        yield text(f"  Estimated from a sample: {', '.join(estimates)}")


def _cold(report: Status) -> Iterator[RenderableType]:
    if report.cold:
        yield from (text(*line) for line in cold.lines(report.cold))


def _peers(report: Status) -> Iterator[RenderableType]:
    if not (peers := report.peers):
        return
    yield text(
        f"Peers: {peers.fetched_blocks:,} blocks fetched "
        f"({format_size(peers.tcp_bytes_received + peers.rdma_bytes_received)}), "
        f"{peers.copied_blocks:,} copied, {peers.served_blocks:,} served "
        f"({format_size(peers.tcp_bytes_sent + peers.rdma_bytes_sent)}); "
        f"{peers.locations:,} locations of {peers.location_limit:,}, "
        f"{peers.stale_locations:,} found stale"
    )
    if rdma := peers.rdma:
        yield text(
            f"  RDMA: {format_size(peers.rdma_bytes_received)} read over "
            f"{peers.rdma_transport or 'no transport yet'}, "
            f"{format_size(rdma.registered_bytes)} registered"
        )
        yield from (text(f"  By lanes from {each}", "yellow") for each in rdma.on_lanes)
    for names, what in ((peers.down, "do not answer"), (peers.not_members, "are no members")):
        if names:
            yield text(f"  These shards {what}: {', '.join(names)}", "yellow")


def _tenants(report: Status) -> Iterator[RenderableType]:
    return tenants.section(report.tenants)


def _contracts(report: Status) -> Iterator[RenderableType]:
    keyspaces = report.contracts
    if not keyspaces:
        yield text("Nothing is stored, and nothing has been asked for.")
        return
    rows = (
        (
            str(number),
            keyspace.tenant,
            misses.contract_name(keyspace.contract),
            format_size(keyspace.block_bytes),
            f"{keyspace.blocks:,}",
            f"{keyspace.asked_blocks:,}",
            f"{keyspace.found_blocks / keyspace.asked_blocks:.1%}" if keyspace.asked_blocks else "",
        )
        for number, keyspace in enumerate(keyspaces, 1)
    )
    yield table(["#", "tenant", "contract"], ["block", "stored", "asked", "hit"], rows)
    if more := report.contract_count - len(keyspaces):
        yield text(f"... and {more:,} more contracts")
    numbered = [(f"Contract {number}", each) for number, each in enumerate(keyspaces, 1)]
    yield from (text(line, "yellow") for line in misses.explain(numbered))


def _holders(report: Status) -> Iterator[RenderableType]:
    holders = report.holders
    attached = sum(holder.attached for holder in holders)
    shown = "" if len(holders) == report.holder_count else f" of the first {len(holders)}"
    yield text(f"Clients: {report.holder_count:,} with this one; {attached}{shown} attached")
    for holder in holders:
        name, credit = holder.name, format_size(holder.credit_bytes)
        process = f"its process ({holder.pid})" if holder.pid else "its process"
        if holder.cut_off:
            yield text(f"  {name} is cut off; what it mapped returns when it unmaps or dies")
        elif holder.expired_leases:
            yield text(
                f"  {name} is stuck: it holds {credit}, and {holder.expired_leases} of its "
                f"{holder.leases} leases have expired. End {process}, or give its name to "
                "gpucache cluster drain --cut-off",
                "red",
            )
        elif holder.overdue_bytes:
            yield text(
                f"  {name} is stuck: it does not unmap {format_size(holder.overdue_bytes)}, so no "
                f"memory that it maps can pass to others. Let {process} run, or end it",
                "red",
            )
        elif holder.leases:
            yield text(f"  {name} holds {credit} in {holder.leases} leases")


def _trouble(report: Status) -> Iterator[RenderableType]:
    for title, causes in (("Requests cut short", report.shortfalls), ("Errors", report.errors)):
        if counts := ", ".join(f"{cause} {count:,}" for cause, count in causes.items()):
            yield text(f"{title}: {counts}", "yellow")
