import datetime
import json
import re
import shutil
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import gpucache
from gpucache.transport.wire import messages
from tests.support import server_faults
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.members import Members
from tests.support.server_process import ServerProcess, acl
from tests.support.servers import eventually, operate, status

ROOT = Path(__file__).parents[3]
TENANT = 'a "tenant" \\ {le=1}'
CONTRACT = contract_of(4096, model='model"} forged_metric 1')
CONFIG = f"""
metrics = "127.0.0.1:0"
log_format = "json"
cold = "cold"
[tenants.{json.dumps(TENANT)}]
memory = "8MiB"
{acl("default", TENANT)}
"""
QUERIES = [
    target["expr"]
    for panel in json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    for target in panel["targets"]
]
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(address, path, method="GET"):
    try:
        request = urllib.request.Request(f"http://{address}{path}", method=method)
        with _direct.open(request, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


def use(server, salt):
    """Stores six blocks, asks for eight as an engine does, and then for three others."""
    keys, other = chain(CONTRACT, 8, salt), contract_of(revision="other")
    with gpucache.connect(server.address, server.credentials, timeout=30) as client:
        cache = client.cache(CONTRACT)
        assert cache.put(keys[:6], blocks_for(CONTRACT, keys[:6])) == 6
        assert len(cache.get(keys[: cache.lookup(keys)])) == 6
        assert client.cache(other).lookup(chain(other, 3)) == 0


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    directory = tmp_path_factory.mktemp("watched")
    with ServerProcess(directory, config=CONFIG, prepare=server_faults.two_cold_timeouts) as server:
        server.routes = status(server)["metrics_address"]
        use(server, "first")
        with socket.create_connection(("127.0.0.1", int(server.address.split(":")[1]))) as sock:
            sock.sendall(b"\x16 is no TLS")
            eventually(lambda: server.errors("connection_tls"))
        server.scraped = fetch(server.routes, "/metrics")[1]
        yield server


def samples(server):
    families = text_string_to_metric_families(server.scraped)
    return [sample for family in families for sample in family.samples]


def test_metrics_count_what_a_client_did(watched):
    def figure(name, **labels):
        [found] = [
            s for s in samples(watched) if (s.name, s.labels) == (f"gpucache_{name}", labels)
        ]
        return found.value

    assert figure("hit_blocks_total", tenant=TENANT, tier="host") == 6
    assert figure("missed_blocks_total", tenant=TENANT, cause="key") == 2
    assert figure("missed_blocks_total", tenant=TENANT, cause="contract") == 3
    assert figure("read_bytes_total", tenant=TENANT) == 6 * 4096
    assert figure("memory_bytes", tier="host", state="live") == 6 * 4096
    assert figure("quota_bytes", tenant=TENANT) == 8 << 20
    assert figure("request_seconds_bucket", request="Lookup", le="+Inf") == 2
    assert figure("request_seconds_sum", request="Lookup") > 0
    assert figure("errors_total", kind="connection_tls") == 1
    assert figure("cold_errors_total", stage="payload", cause="timeout") == 2
    expires = datetime.datetime.fromisoformat(status(watched)["security"]["certificate_expires"])
    assert figure("certificate_expiry_timestamp_seconds") == expires.timestamp()
    assert "forged" not in watched.scraped


def test_the_page_lists_exactly_the_metrics(watched, tmp_path):
    with Members(tmp_path) as fleet:
        fleet.start("a", more='metrics = "127.0.0.1:0"')
        scraped = watched.scraped + fetch(fleet.status("a")["metrics_address"], "/metrics")[1]
    table = (ROOT / "docs/monitoring.md").read_text().partition("| Metric |")[2].split("\n\n")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    exported = set(re.findall(r"^# TYPE gpucache_(\w+)", scraped, re.MULTILINE))
    assert sorted(re.findall(r"`(\w+)`", " ".join(rows))) == sorted(exported)


def test_the_dashboard_names_only_real_metrics(watched):
    named = set(re.findall(r"gpucache_\w+", (ROOT / "deploy/grafana.json").read_text()))
    assert len(named) > 10
    assert named <= {sample.name for sample in samples(watched)}


@pytest.mark.release
def test_every_query_of_the_dashboard_finds_data_in_prometheus(watched, tmp_path):
    if not shutil.which("prometheus"):
        pytest.skip("needs prometheus on PATH: install Debian's or conda-forge's package")
    job = {"job_name": "gpucache", "static_configs": [{"targets": [watched.routes]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def finds_data(query):
        query = re.sub(r"\$(shard|tenant)", ".*", query.replace("$__rate_interval", "1m"))
        try:
            code, body = fetch(address, f"/api/v1/query?query={urllib.parse.quote(query)}")
        except urllib.error.URLError:  # it is still starting
            return False
        assert code in (200, 503), body
        return code == 200 and json.loads(body)["data"]["result"]

    command = ["prometheus", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            eventually(lambda: finds_data("rate(gpucache_read_bytes_total[1m])"), 120)
            assert [query for query in QUERIES if not finds_data(query)] == []
        finally:
            prometheus.kill()


def test_a_draining_server_is_alive_but_not_ready(watched):
    assert fetch(watched.routes, "/readyz?probe=1") == (200, "ready\n")
    operate(watched, messages.Drain(True))
    assert fetch(watched.routes, "/readyz") == (503, "draining\n")
    assert fetch(watched.routes, "/healthz") == (200, "alive\n")
    operate(watched, messages.Drain(False))
    assert fetch(watched.routes, "/readyz", "HEAD") == (200, "")


def test_a_shard_without_a_snapshot_is_not_ready(tmp_path):
    config = 'metrics = "127.0.0.1:0"\nmembership = "absent.toml"\nname = "a"'
    with ServerProcess(tmp_path, config=config) as server:
        code, why = fetch(status(server)["metrics_address"], "/readyz")
    assert (code, "snapshot" in why) == (503, True)


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (b"GET /other HTTP/1.0\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\nHost: a\r\n\r\n", 405),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (b"GET /" + b"a" * (16 << 10), 431),
    ],
    ids=["route", "method", "tls", "long"],
)
def test_a_wrong_request_is_refused_while_others_idle(watched, sent, code):
    where = ("127.0.0.1", int(watched.routes.split(":")[1]))
    with socket.create_connection(where), socket.create_connection(where, 30) as sock:
        sock.sendall(sent)
        assert sock.recv(12) == b"HTTP/1.1 %d" % code
    assert not watched.errors("connection_bug")


def test_every_line_of_the_json_log_is_an_object(watched):
    lines = [json.loads(line) for line in watched.log.read_text().splitlines()]
    assert all({"time", "level", "logger", "message"} <= line.keys() for line in lines)
    [line] = [line for line in lines if line.get("error") == "connection_tls"]
    assert (line["level"], line["count"]) == ("warning", 1)


def test_no_text_can_forge_a_line_of_the_text_log(tmp_path):
    with ServerProcess(tmp_path, prepare=server_faults.logs_a_forged_line) as server:
        first, *below = server.log.read_text().splitlines()
    assert first.endswith(r"WARNING x\n2026 INFO forged\x1b[2J")
    assert below[:2] == ["    OSError: x", r"    2026 INFO forged\x1b[2J"]
