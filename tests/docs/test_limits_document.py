"""docs/limits.md gives the code's own figures, and the limitations in the manual are real."""

import os
import re
import runpy

from gpucache import contract
from gpucache.base import attributes, text_files, threads
from gpucache.base.sizes import format_size as size
from gpucache.cli.engine_spike import abi_file
from gpucache.cli.size import layers, model_config
from gpucache.client import connecting, transfer_queue
from gpucache.client.pages import bounce, layout
from gpucache.client.pages import interface as pages
from gpucache.cold import backlog, catalog, keyring
from gpucache.cold import format as cold_format
from gpucache.measuring import trace
from gpucache.membership import etcd, snapshot_text
from gpucache.memory import budget
from gpucache.routing import connections, fleet, ledger, lookup, mutation, sharded_client, watch
from gpucache.security import revocations
from gpucache.server import settings
from gpucache.server.access import audit
from gpucache.server.cold_tier import refill, sync, tombstones, writer
from gpucache.server.connections import lane_workers
from gpucache.server.monitoring import http as routes
from gpucache.server.monitoring import status, tenant_status
from gpucache.server.peers import (
    announcer,
    bars,
    fetches,
    links,
    locations,
    member,
    nixl_keeper,
    outbox,
    prefetches,
    service,
)
from gpucache.server.peers.pieces import PieceSizer
from gpucache.server.requests import feeds
from gpucache.server.timings import DEFAULT_TIMINGS
from gpucache.store import moves, reuse
from gpucache.store.leases import lease as leases
from gpucache.store.leases import writers
from gpucache.store.tiers import segments
from gpucache.transport.control import requests, tls
from gpucache.transport.rdma import pairs, process
from gpucache.transport.tcp import lanes, pace
from gpucache.transport.wire import messages
from gpucache.vmm import creator
from tests.store.rig import GIB, MIB
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.manual import text_of
from tests.support.proxy import Proxy

ROWS = dict(re.findall(r"^\| (?!What )(.*?) \| (.*?) \|", text_of("docs/limits.md"), re.MULTILINE))


def segments_in(room_bytes):
    return room_bytes // segments.TierSize(room_bytes, 1).segment_bytes_for(1)


def test_every_row_has_the_code_s_figure(monkeypatch):
    def with_cores(count):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(count))
        return lanes.lanes_per_shard(), runpy.run_path(lane_workers.__file__)["WORKERS"]

    least_lanes, least_workers = with_cores(1)
    most_lanes, most_workers = with_cores(1000)
    least_blocks, most_blocks = budget.max_blocks(1), budget.max_blocks(1 << 50)
    figures = {
        "Segments in a tier": (
            f"{segments_in(2 * MIB)} to {segments_in(4 * GIB - 1)} with 2 MiB to 4 GiB of room; "
            f"{segments_in(8 * GIB)} or more from 8 GiB; "
            f"{segments_in(256 * GIB):,} or more from 256 GiB; "
            f"with many pools, {segments.SEGMENTS_PER_POOL} or more for each, "
            f"up to {segments.MAX_SEGMENTS:,} or a quarter of the limit on open files"
        ),
        "Blocks in a tier": (
            f"one for each {size(GIB // budget.max_blocks(GIB))} of room; "
            f"at least {least_blocks:,}, at most {most_blocks:,}"
        ),
        "A put's wait for another client that writes the same block": f"{writers.PATIENCE_S:g} s",
        "GPUs": segments.MAX_GPUS,
        "Lane copies at once": (
            f"{with_cores(10)[1] // 10} a core, from {least_workers} to {most_workers}; "
            "half for a tenant, if there are several"
        ),
        "A copy's wait for its client": (
            f"{lane_workers.PATIENCE_S:g} s for {size(lane_workers.STEP_BYTES)}"
        ),
        "The slowest transfer that keeps its lease": f"{size(leases.SLOWEST_BYTES_PER_S)} a second",
        "A lease whose bytes keep crossing a lane": f"{leases.LONGEST_LEASE_S:,g} s",
        "Reads waiting for promotion to a GPU": moves._MAX_REQUESTS,
        "One promotion": size(moves._MAX_MOVE_BYTES),
        "Time for leases to end after SIGTERM": f"{DEFAULT_TIMINGS.stop_grace_s:g} s",
        "Changes that a watch may fall behind; a tenant's watched namespaces": (
            f"{messages.MAX_FEED_BLOCKS:,} blocks; {feeds.MAX_FEEDS_PER_TENANT}"
        ),
        "An HTTP request to `--metrics`": (
            f"{size(routes.MAX_REQUEST_BYTES)}, in {DEFAULT_TIMINGS.authenticate_s:g} s"
        ),
        "Locations": (
            f"{service.LOCATIONS_PER_BLOCK} for each block that the host tier can index, "
            f"at {locations.BYTES_PER_LOCATION} bytes each"
        ),
        "Holders in a location": messages.MAX_HOLDERS,
        "Keys waiting to be announced to one member": outbox.MAX_QUEUED_KEYS,
        "Invalidations waiting for one member": outbox.MAX_QUEUED_FORGETS,
        "A commit's wait for the keepers": f"{announcer.SILENT_S:g} s",
        "Fetches": (
            f"{links.FETCHES_AT_ONCE} at once, {links.MAX_QUEUED_FETCHES:,} waiting, "
            f"of {fetches.MAX_BLOCKS:,} blocks in all"
        ),
        "One fetch": f"{links.FETCH_TIMEOUTS * DEFAULT_TIMINGS.peer_timeout_s:g} s",
        "One read by RDMA": (
            f"{size(PieceSizer.for_rdma().most_bytes)}, in {DEFAULT_TIMINGS.peer_timeout_s:g} s"
        ),
        "A first fetch's wait for RDMA to connect": (
            f"{pairs._PROBE_WAIT_SHARE * DEFAULT_TIMINGS.peer_timeout_s:g} s"
        ),
        "Keys in the life of one NIXL process; its silence": (
            f"{process.MAX_KEYS:,}; {nixl_keeper.HANG_S:g} s"
        ),
        "Searches of the fleet": (
            f"{links.SEARCHES_AT_ONCE} at once, {links.MAX_QUEUED_SEARCHES:,} waiting, "
            f"of {member.MAX_SEARCHED_KEYS:,} keys in all; a tenant may have half"
        ),
        "Contracts that lookups fetch for": prefetches.MAX_REGISTERED,
        f"Lookups waiting to fetch, while {links.FETCHES_AT_ONCE // 2} fetches or "
        f"{size(prefetches.BUSY_BYTES)} are under way": (
            f"{prefetches.MAX_WAITING:,}, of {prefetches.MAX_WAITING_KEYS:,} keys in all, "
            f"for {prefetches.WAIT_S:g} s"
        ),
        "Barred keys": bars.MAX_BARRED_KEYS,
        "Packs that were told of and are not read yet": sync.MAX_PACKS_TOLD,
        "Shards connected": connections.MAX_OPEN_SHARDS,
        "Lanes to one shard": f"one a core, from {least_lanes} to {most_lanes}",
        "One lease by lane; the bytes on their way to or from a shard": (
            f"what the link carries in {pace._LEASE_S:g} s, rounded up to a block; "
            f"a lease has at most {size(pace._MOST_LEASE_BYTES)}"
        ),
        "One lease by lane before the link has been measured": (
            f"{size(lanes._FIRST_FILL_BYTES)} to write, {size(lanes._FIRST_PIN_BYTES)} to read"
        ),
        "Idle lanes": lanes.MAX_IDLE_LANES,
        "Shards under way in one call": fleet.MAX_PARTS_AT_ONCE,
        "Requests that one shard has not answered": requests.MAX_REQUESTS_IN_FLIGHT,
        "Lookups waiting for a thread": lookup.MAX_QUEUED_LOOKUPS,
        "Gets and puts of `client.aio`": (
            f"{sharded_client.CALLS_AT_ONCE} at once, {sharded_client.MAX_QUEUED_CALLS:,} waiting"
        ),
        "Loads and saves queued on one `PagedKV`": transfer_queue.MAX_QUEUED_TRANSFERS,
        "Batches under way on one `PagedKV`": (
            f"{transfer_queue.LOADS_AT_ONCE} of loads and 1 of saves, "
            f"not counting those over {transfer_queue.FAR_LONGER} times as long"
        ),
        "Threads that help with parts of calls": threads.MAX_HELPERS,
        "Mutations in the retry ledger": ledger.MAX_ENTRIES,
        "Sends of one mutation, with `retry_mutations`": mutation.MAX_SENDS,
        "Pinned buffers between lanes and a GPU": (
            f"{bounce.MAX_BOUNCE_BUFFERS} each way, of {pages.BOUNCE_BYTES >> 20} MiB or one block"
        ),
        "A lane's buffer in a batch, or while the engine keeps the GIL busy": (
            f"{lanes.MOST_STEP_BYTES >> 20} MiB"
        ),
        "Keys in a watch": watch.MAX_WATCHED_KEYS,
        "`timeout`": f"{connecting._MAX_TIMEOUT_S:,} s",
        "`ttl_s`; a label": (
            f"{attributes.MAX_TTL_S:,} s; {attributes.MAX_LABEL_CHARS:,} characters"
        ),
        "An erasure": f"{messages.MAX_BAR_MS // 1000} s, or `timeout` if that is less",
        "A contract's `layers`": contract._MAX_LAYERS,
        "A contract's other counts": contract._MAX_COUNT,
        "A contract's names": f"{contract._MAX_TEXT_CHARS:,} characters",
        "Pages in a block; its separate runs of memory": (
            f"{layout.MAX_PAGES_PER_BLOCK:,}; {layout.MAX_RUNS_PER_BLOCK:,}"
        ),
        "Importers of one process's `vmm` buffers": creator.MAX_IMPORTERS,
        "Endpoints in an `etcd://` URL": etcd._MAX_ENDPOINTS,
        "A pack": f"{size(writer.PACK_BYTES)}, {cold_format.MAX_PACK_BLOCKS:,} blocks",
        "Blocks waiting to be written": f"{backlog.MAX_BLOCKS:,}, for {backlog.MAX_QUEUES:,} packs",
        "Blocks being refilled": refill._MAX_BLOCKS,
        "Manifests that the catalog keeps": (
            f"{size(catalog.MANIFESTS_BYTES)}, of up to {size(catalog._MOST_MANIFEST_BYTES)} each"
        ),
        "Ranged reads at once": refill.READERS,
        "Tombstones that are not yet durable": tombstones.MAX_PENDING,
        "Tombstones' share of `cold.catalog_memory`": f"{tombstones._MAX_SHARE:.0%}",
        "Keys in the key file": keyring.MAX_KEYS,
        "A config": size(settings.MAX_FILE_BYTES),
        "A size in a config": size(settings._MAX_SIZE_BYTES),
        "Nesting in a config or a snapshot": f"{text_files.MAX_DEPTH} levels",
        "A trace; one of its lines": (
            f"{trace.MAX_BLOCKS:,} blocks; {trace.MAX_LINE_CHARS:,} characters"
        ),
        "A list of hosts; etcd's password file": (
            f"{size(snapshot_text.MAX_TEXT_BYTES)}; {size(etcd._MAX_PASSWORD_BYTES)}"
        ),
        "An ABI file": size(abi_file.MAX_FILE_BYTES),
        "A model's config; its layers; its other counts": (
            f"{size(model_config.MAX_FILE_BYTES)}; {layers.MAX_LAYERS:,}; "
            f"{model_config.MAX_COUNT:,}"
        ),
        "A PEM file": size(tls.MAX_PEM_BYTES),
        "A list of revocations": size(revocations.Revocations.most_bytes()),
        "The list of issued keys": size(revocations.Issued.most_bytes()),
        "The cold tier's key file": size(keyring._MAX_FILE_BYTES),
        "Tenants in status and metrics": tenant_status.MAX_TENANTS,
        "Contracts in status": status._MAX_CONTRACTS,
        "Keys in the sample for [sizing](sizing.md#a-running-server); keys waiting to be sampled": (
            f"{reuse.SAMPLED_KEYS:,}, or a third more if packed; {reuse.MAX_QUEUED_KEYS:,}"
        ),
        "Holders in status": status._MAX_HOLDERS,
        "Audit records of one event": (
            f"{audit.MAX_OF_ONE_EVENT} in {DEFAULT_TIMINGS.audit_window_s:g} s"
        ),
        "Of those, the records of one host, or of one identity and call": audit.MAX_OF_ONE_SUBJECT,
        "Audit records held while the log cannot be written": audit._MAX_UNWRITTEN,
        "A name in an audit record": f"{audit._MAX_TEXT_CHARS} characters",
        "`STATE/audit.log`": size(audit.ROTATE_AT_BYTES),
    }
    written = {what: f"{n:,}" if isinstance(n, int) else n for what, n in figures.items()}
    assert written == ROWS


def test_an_idle_lane_that_was_cut_costs_one_miss(server):
    small = contract_of()
    blocks = blocks_for(small, names := chain(small, 2))
    with Proxy(server) as proxy, proxy.connect(data_path="tcp", timeout=30) as client:
        cache = client.cache(small)
        assert cache.put(names, blocks) == 2
        [lane] = [link for link in proxy.links if link.is_lane]
        lane.cut()
        assert [cache.get(names), cache.get(names)] == [[], blocks]
        assert client.stats.faults == {"unreachable": 1}
