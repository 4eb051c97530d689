"""What running servers show: JSON reports, metrics, routes, audit records, and the environment.

One server has no settings. The other is a fleet's member with a cold tier, a tenant's quota and a
GPU tier on the fake driver. It is put through trouble, since some keys appear only then.
"""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import ssl
import time
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

import gpucache
from gpucache.testing import EmbeddedServer
from tests.support import fake_gpu

TIMEOUT_S = 60
SHARD_CONFIG = """
name = "a"
membership = "{fleet}"
metrics = "127.0.0.1:0"
[cold]
flush_seconds = 0
[tenants.default]
memory = "32MiB"
"""
# The keys of these objects name the trouble that a server has met, and are recorded as `*`.
MAPS = re.compile(r".*\.(errors|cold\.errors\.\*|shortfalls|unreadable|faults)")
DEPENDS_ON_THE_MACHINE = "cgroup_limit_bytes"
FIXED_LABELS = {"tier", "state", "use", "cause", "le"}
REQUESTS = {"Lookup", "Get", "ReservePut", "Commit", "Status"}
JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "text",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}
KEYS = [bytes([number]) * 32 for number in range(2)]
SHAPE = {"dtype": "uint8", "layers": 1, "kv_heads": 1, "head_dim": 8, "block_tokens": 16}
CONTRACT = {"model": "m", "revision": "r1", **SHAPE}


def describe(run, scratch):
    home, fleet, cold = scratch / "home", scratch / "fleet.toml", scratch / "cold"
    (cold / "manifests").mkdir(parents=True)
    (cold / "manifests" / ("ab" * 16)).write_bytes(bytes(100))  # Status counts it as unreadable.
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
        contextlib.ExitStack() as servers,
    ):
        systemd.bind("notify")
        with mock.patch.dict(os.environ, NOTIFY_SOCKET="notify", WATCHDOG_USEC="60000000"):
            plain = EmbeddedServer("16MiB", state_dir=home / ".local/state/gpucache")
            servers.enter_context(plain)
        with pytest.MonkeyPatch.context() as monkeypatch:
            fake_gpu.install(monkeypatch, scratch)
            config = SHARD_CONFIG.format(fleet=fleet)
            shard = EmbeddedServer("64MiB", "16MiB", config=config, cold=cold)
            servers.enter_context(shard)
        init = run("cluster", "init", "--json", _write_batch(shard, fleet), *_at(shard, fleet))
        statuses = [_status(run, plain), *_statuses_in_use(run, shard, fleet)]
        reports = _command_reports(run, plain, shard, fleet, cold)
        yield "json", [*_keys("cluster init", json.loads(init)), *reports]
        yield "routes", list(_routes(run, shard))
        statuses.append(_status_in_trouble(run, shard, fleet, cold))
        yield "status", [entry for status in statuses for entry in _keys("status", status)]
        yield "metrics", list(_metrics(run, shard))
        yield "environment", [*_client_variables(plain, home), *_systemd_variables(systemd)]
        yield "audit log", list(_audit_records(run, plain))


def _cache(client, **fields):
    return client.cache(gpucache.EngineBlockContract(**CONTRACT | fields))


def _put(client, **fields):
    cache = _cache(client, **fields)
    return cache.put(KEYS, [bytes(cache.contract.block_bytes)] * len(KEYS))


def _at(server, address=None):
    return "--address", address or server.address, "--credentials", server.credentials


def _status(run, server):
    return json.loads(run("status", "--json", *_at(server)))


def _until(condition, what):
    give_up_at = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"{what} did not appear"
        time.sleep(0.1)
    return value


def _keys(name, value, status_keys=None):
    if name.endswith(DEPENDS_ON_THE_MACHINE):
        yield (name,)
        return
    if isinstance(value, dict) and value.keys() == status_keys:
        yield name, "a status"
        return
    yield name, JSON_TYPES[type(value)]
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _keys(f"{name}.{'*' if MAPS.fullmatch(name) else key}", inner, status_keys)
    elif isinstance(value, list):
        for inner in value:
            yield from _keys(f"{name}.[]", inner, status_keys)


def _write_batch(shard, fleet):
    batch = fleet.with_name("batch.toml")
    batch.write_text(f'[[shard]]\nname = "a"\naddress = "{shard.address}"\n')
    return batch


def _statuses_in_use(run, shard, fleet):
    with gpucache.connect(fleet, shard.credentials, timeout=TIMEOUT_S) as client:
        assert _cache(client, revision="r0").lookup(KEYS) == 0
        yield _status(run, shard)
        assert _put(client) == len(_cache(client).get(KEYS)) == len(KEYS)
        assert _put(client, layer_bytes=[64], extra={"order": "NHD"}) == len(KEYS)
    run("suspend", *_at(shard))
    yield _status(run, shard)
    run("resume", *_at(shard))
    _until(lambda: _status(run, shard)["gpus"][0]["free_bytes"] is not None, "free GPU memory")
    _until(lambda: _status(run, shard)["cold"]["unreadable"], "the unreadable manifest")
    _until(lambda: not _status(run, shard)["membership"]["directory_trouble"], "the snapshot")
    yield _status(run, shard)


def _command_reports(run, plain, shard, fleet, cold):
    status_keys = _status(run, shard).keys()

    def report(command, *flags, name=None, **options):
        printed = json.loads(run(*command.split(), "--json", *flags, **options))
        return _keys(name or command, printed, status_keys)

    yield from report("cluster apply", _write_batch(shard, fleet), *_at(shard, fleet))
    yield from report("cluster show", *_at(shard, fleet))
    yield from report("cluster drain", "--undo", *_at(shard))
    yield from report("status", *_at(shard, fleet), name="status of a fleet")
    yield from report("suspend", *_at(shard))
    yield from report("resume", *_at(shard))
    yield from report("flush", "--model", "another", *_at(shard, fleet))
    yield from report("credentials list", "--state-dir", plain.state_dir)
    yield from report("doctor", *_at(plain), may_fail=True)
    (abi := fleet.with_name("abi.json")).write_text(json.dumps(CONTRACT | {"revision": "r2"}))
    yield from report("engine-spike", abi, *_at(shard), may_fail=True)
    (trace := fleet.with_name("trace")).write_text('{"input_length": 512, "hash_ids": [0]}\n' * 2)
    yield from report("replay", trace, "--block-bytes", 4096, *_at(plain))
    yield from report("replay --sweep", trace, "--block-bytes", 4096)
    # A payload whose manifest is gone is an orphan.
    _until(lambda: _status(run, shard)["cold"]["packs"], "a pack")
    for manifest in (cold / "manifests").iterdir():
        manifest.unlink()
        for payload in (cold / "payloads").glob(manifest.name):
            os.utime(payload, (0, 0))
    yield from report("cold orphans", "--state-dir", shard.state_dir, "--cold", cold)


def _ask(address, method, route):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=TIMEOUT_S)) as connection:
        connection.request(method, route)
        response = connection.getresponse()
        return response.status, response.read().decode()


def _routes(run, shard):
    address = _status(run, shard)["metrics_address"]
    for state, flags in (("draining", ()), ("serving", ("--undo",))):
        run("cluster", "drain", *flags, *_at(shard))
        for route in ("/metrics", "/healthz", "/readyz"):
            for method in ("GET", "HEAD"):
                yield f"{method} {route}", f"{_ask(address, method, route)[0]} while {state}"


def _status_in_trouble(run, shard, fleet, cold):
    cold.rename(cold.with_name("moved"))
    cold.touch()
    with gpucache.connect(fleet, shard.credentials, timeout=TIMEOUT_S) as client:
        assert _put(client, revision="r3") == len(KEYS)
        _until(lambda: _status(run, shard)["cold"]["trouble"], "the cold tier's trouble")
        run("cluster", "drain", *_at(shard))
        assert _put(client, revision="r4") == 0
    fleet.write_text("not a snapshot")
    _until(lambda: _status(run, shard)["membership"]["directory_trouble"], "the snapshot's trouble")
    return _status(run, shard)


def _metrics(run, shard):
    address = _status(run, shard)["metrics_address"]
    # The server answers from its last scrape for a moment, and that one was before the trouble.
    _until(
        lambda: "\ngpucache_cold_errors_total{" in _ask(address, "GET", "/metrics")[1], "a failure"
    )
    _until(lambda: "\ngpucache_errors_total{" in _ask(address, "GET", "/metrics")[1], "an error")
    for family in text_string_to_metric_families(_ask(address, "GET", "/metrics")[1]):
        for sample in family.samples:
            yield sample.name, family.type, f"labels ({' '.join(sorted(sample.labels))})"
            if "errors" not in sample.name:
                fixed = sorted(FIXED_LABELS & sample.labels.keys())
                yield from ((f"{sample.name} {each}={sample.labels[each]}",) for each in fixed)
            if sample.name.endswith("_count") and sample.labels["request"] in REQUESTS:
                yield (f"{sample.name} request={sample.labels['request']}",)


def _client_variables(server, home):
    """Each trait tells what came of a put with this variable set, and no other."""

    def outcome(variables, *arguments):
        nowhere = {"GPUCACHE_STATE_DIR": "", "HOME": str(home / "nowhere")}
        with mock.patch.dict(os.environ, nowhere | {k: str(v) for k, v in variables.items()}):
            try:
                with gpucache.connect(*arguments, data_path="shared", timeout=TIMEOUT_S) as client:
                    return "stores" if _put(client) else "stores nothing"
            except gpucache.Error as error:
                return f"raises {type(error).__name__}"

    both = (server.address, server.credentials)
    (moved := home / "moved.sock").symlink_to(server.state_dir / "socket" / "shared.sock")
    yield "none", f"a put {outcome({})}"
    for name, meaning, value, arguments in (
        ("GPUCACHE_ADDRESS", "the server's", server.address, (None, server.credentials)),
        ("GPUCACHE_CREDENTIALS", "the server's", server.credentials, (server.address,)),
        ("GPUCACHE_STATE_DIR", "the server's", server.state_dir, ()),
        ("XDG_STATE_HOME", "above the server's", server.state_dir.parent, ()),
        ("HOME", "above the server's", home, ()),
        ("GPUCACHE_SERVER_NAME", "malformed", "not a name", both),
        ("GPUCACHE_SOCKET", "the server's", moved, both),
        ("GPUCACHE_SOCKET", "missing", home / "missing.sock", both),
    ):
        yield name, f"if {meaning}, a put {outcome({name: value}, *arguments)}"


def _systemd_variables(systemd):
    systemd.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            for line in systemd.recv(4096).decode().splitlines():
                if line in ("READY=1", "WATCHDOG=1"):
                    yield "NOTIFY_SOCKET" if "READY" in line else "WATCHDOG_USEC", f"sends {line}"


def _audit_records(run, server):
    def await_record(event):
        _until(lambda: f'"{event}"' in log.read_text(), f"the audit record {event!r}")

    log = server.state_dir / "audit.log"
    no_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    no_certificate.check_hostname = False
    no_certificate.load_verify_locations(server.credentials)
    host, _, port = server.address.partition(":")
    with no_certificate.wrap_socket(socket.create_connection((host, port))):
        await_record("turned_away")
    run("credentials", "issue", "guest", "--state-dir", server.state_dir)
    guest = server.state_dir / "credentials" / "guest.pem"
    run("status", "--address", server.address, "--credentials", guest, may_fail=True)
    await_record("denied")
    os.kill(server.pid, signal.SIGHUP)
    await_record("reload")
    run("cluster", "drain", "--undo", *_at(server))
    with server.connect(timeout=TIMEOUT_S) as client:
        _put(client)
        run("credentials", "revoke", "default", "--state-dir", server.state_dir, may_fail=True)
        await_record("ousted")
    for record in map(json.loads, log.read_text().splitlines()):
        yield from _keys(record["event"], record)
