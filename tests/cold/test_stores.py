import base64
import contextlib
import os
import socket
import ssl
import time

import pytest
from botocore.configprovider import BOTOCORE_DEFAUT_SESSION_VARIABLES

import gpucache
from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.format import SETTLE_S
from gpucache.cold.stores.interface import delete_verified
from gpucache.cold.stores.opening import open_adapter
from gpucache.cold.stores.s3_connections import current_call
from tests.cold.faulty_proxy import FaultyProxy
from tests.cold.rig import soon
from tests.support.certificates import LOOPBACK, certify, directory_of

DATA = bytes(range(256)) * 1024
PATH = "payloads/one"


def trouble(call, *arguments):
    with pytest.raises(ColdFault) as raised:
        call(*arguments)
    return raised.value.trouble


def read(adapter, path, start, stop, until):
    data = memoryview(bytearray(stop - start))
    with adapter.read(path, start, stop, until) as fill:
        fill(data[:1])
        fill(data[1:])
    return data


CALLS = {
    "put": lambda adapter, until: adapter.put(PATH, DATA, until),
    "size": lambda adapter, until: adapter.size(PATH, until),
    "get": lambda adapter, until: adapter.get(PATH, len(DATA), until),
    "read": lambda adapter, until: read(adapter, PATH, 0, len(DATA), until),
    "delete": lambda adapter, until: adapter.delete(PATH, until),
    "list": lambda adapter, until: adapter.list("payloads", until),
}


def test_an_object_comes_back_whole_or_by_range_until_it_is_deleted(place):
    adapter = place.adapter
    adapter.put(PATH, memoryview(DATA), soon())
    adapter.put("manifests/other", b"x", soon())
    assert adapter.size(PATH, soon()) == len(DATA)
    assert adapter.get(PATH, len(DATA), soon()) == DATA
    assert read(adapter, PATH, 1000, 70_001, soon()) == DATA[1000:70_001]
    listing = adapter.list("payloads", soon())
    assert {name: each.size_bytes for name, each in listing.objects.items()} == {"one": len(DATA)}
    assert listing.objects["one"].written_at == pytest.approx(listing.began_at, abs=60)
    assert trouble(adapter.get, PATH, len(DATA) - 1, soon()) is Trouble.CORRUPT
    for start in (len(DATA) - 5, len(DATA)):
        assert trouble(read, adapter, PATH, start, len(DATA) + 5, soon()) is Trouble.TRUNCATED
    for _ in range(2):
        delete_verified(adapter, PATH, soon())
    assert adapter.list("payloads", soon()).objects == {}
    for name in ("size", "get", "read"):
        assert trouble(CALLS[name], adapter, soon()) is Trouble.MISSING


def test_no_call_begins_after_its_deadline(place):
    for call in CALLS.values():
        assert trouble(call, place.adapter, time.monotonic()) is Trouble.TIMEOUT
    assert place.objects() == {}


@pytest.mark.parametrize(
    ("call", "request_", "fault"),
    [
        ("get", ("GET", "payloads"), "drip"),
        ("read", ("GET", "payloads"), "drip"),
        ("get", ("GET", "payloads"), "header drip"),
        ("list", ("LIST", ""), "header drip"),
        ("put", ("PUT", "payloads"), "stall"),
        ("size", ("HEAD", "payloads"), "stall"),
        ("delete", ("DELETE", "payloads"), "stall"),
        ("list", ("LIST", ""), "stall"),
    ],
)
def test_a_server_that_drips_or_stalls_cannot_outlast_the_deadline(bucket, call, request_, fault):
    bucket.adapter.put(PATH, DATA, soon())
    adapter = open_adapter(bucket.location, None, bucket.proxy.endpoint)
    adapter.size(PATH, soon())
    bucket.proxy.spoil(*request_, fault)  # Without the deadline, the test itself would time out.
    assert trouble(CALLS[call], adapter, time.monotonic() + 0.1) is Trouble.TIMEOUT
    bucket.proxy.heal()
    CALLS["put"](adapter, soon())


@pytest.fixture
def front(s3, tmp_path, monkeypatch):
    """Starts a FaultyProxy for a scheme. Its CA is in `tmp_path / "ca.crt"`."""
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")):
            monkeypatch.delenv(name)
    authority = certify("ca")
    directory_of(tmp_path, certify("store", authority, [LOOPBACK]), authority)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")
    with contextlib.ExitStack() as stack:
        yield lambda scheme: stack.enter_context(
            FaultyProxy(s3.port, tls if scheme == "https" else None)
        )


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
def test_a_tls_endpoint_is_trusted_only_by_its_ca_and_under_its_name(
    s3, front, tmp_path, monkeypatch, variable
):
    def put(endpoint):
        CALLS["put"](open_adapter(s3.new_location(), None, endpoint), soon())

    store = front("https")
    assert trouble(put, store.endpoint) is Trouble.UNREACHABLE
    monkeypatch.setenv(variable, str(tmp_path / "ca.crt"))
    assert trouble(put, store.endpoint.replace("127.0.0.1", "localhost")) is Trouble.UNREACHABLE
    put(store.endpoint)
    assert store.seen == [("PUT", "payloads")]


def test_a_certificate_may_name_the_endpoint_in_its_common_name_alone(s3, tmp_path, monkeypatch):
    authority = certify("ca")
    directory_of(tmp_path, certify("localhost", authority), authority)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.crt"))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with FaultyProxy(s3.port, tls) as store:
        by_address = open_adapter(s3.new_location(), None, store.endpoint)
        assert trouble(CALLS["put"], by_address, soon()) is Trouble.UNREACHABLE
        endpoint = store.endpoint.replace("127.0.0.1", "localhost")
        CALLS["put"](open_adapter(s3.new_location(), None, endpoint), soon())
    assert store.seen == [("PUT", "payloads")]


@pytest.mark.parametrize("is_old_botocore", [False, True])
@pytest.mark.parametrize(("setting", "expected"), [("true", 1), ("false", 0)])
def test_connections_follow_the_keepalive_setting_of_the_aws_config_file(
    s3, tmp_path, monkeypatch, setting, expected, is_old_botocore
):
    (tmp_path / "config").write_text(f"[default]\ntcp_keepalive = {setting}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    if is_old_botocore:
        monkeypatch.delitem(BOTOCORE_DEFAUT_SESSION_VARIABLES, "tcp_keepalive", raising=False)
    adapter = open_adapter(s3.new_location(), None, s3.endpoint)
    CALLS["put"](adapter, soon())
    with adapter.read(PATH, 0, len(DATA), soon()):
        sock = current_call().connection.sock
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) == expected


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
@pytest.mark.parametrize("proxy_scheme", ["http", "https"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_requests_go_through_the_environments_proxy_and_keep_their_deadline(
    s3, front, tmp_path, monkeypatch, scheme, proxy_scheme
):
    store, proxy = front(scheme), front(proxy_scheme)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.crt"))
    monkeypatch.setenv(f"{scheme}_proxy", proxy.endpoint.replace("//", "//user:p%40ss@"))
    adapter = open_adapter(s3.new_location(), None, store.endpoint)
    CALLS["put"](adapter, soon())
    assert CALLS["read"](adapter, soon()) == DATA
    assert proxy.logins == {"Basic " + base64.b64encode(b"user:p@ss").decode()}
    for fault in ("drip", "header drip"):
        for each in (store, proxy):
            each.spoil("GET", "payloads", fault)
        adapter.size(PATH, soon())  # This opens a connection, so that the deadline meets the drip.
        assert trouble(CALLS["get"], adapter, time.monotonic() + 0.1) is Trouble.TIMEOUT


def test_an_endpoint_in_no_proxy_is_reached_directly(s3, front, monkeypatch):
    proxy = front("http")
    monkeypatch.setenv("http_proxy", proxy.endpoint)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    adapter = open_adapter(s3.new_location(), None, s3.endpoint)
    assert trouble(CALLS["size"], adapter, soon()) is Trouble.MISSING
    assert proxy.seen == []


@pytest.mark.parametrize(
    ("fault", "call", "request_", "expected"),
    [
        ("403", "get", ("GET", "payloads"), Trouble.DENIED),
        ("expired token", "get", ("GET", "payloads"), Trouble.DENIED),
        ("expired token", "size", ("HEAD", "payloads"), Trouble.DENIED),
        ("503", "put", ("PUT", "payloads"), Trouble.THROTTLED),
        ("refusal", "get", ("GET", "payloads"), Trouble.UNREACHABLE),
        ("lost answer", "put", ("PUT", "payloads"), Trouble.UNREACHABLE),
        ("truncation", "read", ("GET", "payloads"), Trouble.TRUNCATED),
        ("truncation", "list", ("LIST", ""), Trouble.UNREACHABLE),
    ],
)
def test_each_failure_is_named_and_is_not_retried(bucket, fault, call, request_, expected):
    bucket.adapter.put(PATH, DATA, soon())
    bucket.proxy.spoil(*request_, fault)
    adapter = open_adapter(bucket.location, None, bucket.proxy.endpoint)
    assert trouble(CALLS[call], adapter, soon()) is expected
    # After a 400 with no body, botocore asks for the bucket's region.
    assert [each for each in bucket.proxy.seen if each != ("HEAD", "")] == [request_]


def test_a_connection_is_used_again_only_if_its_answer_was_read_to_the_end(bucket):
    adapter = open_adapter(bucket.location, None, bucket.proxy.endpoint)
    adapter.put("payloads/empty", b"", soon())
    assert adapter.get("payloads/empty", 1, soon()) == b""
    for name in ("put", "get", "read", "size"):
        CALLS[name](adapter, soon())
    assert len(bucket.proxy.peers) == 1
    with adapter.read(PATH, 0, len(DATA), soon()) as fill:
        fill(bytearray(10))
    assert CALLS["get"](adapter, soon()) == DATA
    assert len(bucket.proxy.peers) == 2


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_pack_crosses_whole_and_one_that_is_refused_before_its_end_is_denied(
    s3, front, tmp_path, monkeypatch, scheme
):
    store, pack = front(scheme), DATA * 64
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.crt"))
    adapter = open_adapter(s3.new_location(), None, store.endpoint)
    adapter.put(PATH, pack, soon())
    assert read(adapter, PATH, 5, len(pack), soon()) == pack[5:]
    assert adapter.list("payloads", soon()).objects["one"].size_bytes == len(pack)
    delete_verified(adapter, PATH, soon())
    store.spoil("PUT", "payloads", "early 403")
    assert trouble(adapter.put, PATH, pack, soon()) is Trouble.DENIED


def test_deleting_a_missing_object_succeeds_where_the_store_answers_404(bucket):
    bucket.proxy.spoil("DELETE", "payloads", "404")
    delete_verified(open_adapter(bucket.location, None, bucket.proxy.endpoint), PATH, soon())
    assert bucket.proxy.seen == [("DELETE", "payloads"), ("HEAD", "payloads")]


@pytest.mark.parametrize("call", ["list", "put"])
def test_only_a_versioned_bucket_gets_a_warning(s3, call):
    s3.client.create_bucket(Bucket=f"versioned-{call}")
    enabled = {"Status": "Enabled"}
    s3.client.put_bucket_versioning(Bucket=f"versioned-{call}", VersioningConfiguration=enabled)
    places = (s3.new_location(), f"s3://versioned-{call}")
    plain, versioned = (open_adapter(each, None, s3.endpoint) for each in places)
    for adapter in (plain, versioned):
        CALLS[call](adapter, soon())
    assert plain.warning is None
    assert "noncurrent versions" in versioned.warning


def test_a_directory_that_has_gone_is_not_made_again_and_passes_for_no_empty_one(tmp_path):
    adapter = open_adapter(str(tmp_path / "disk"), None, None)
    (tmp_path / "disk").rmdir()
    assert {trouble(CALLS[name], adapter, soon()) for name in CALLS if name != "delete"} == {
        Trouble.FAILED
    }


def test_a_delete_that_lies_is_found_out(bucket):
    bucket.adapter.put(PATH, DATA, soon())
    bucket.proxy.spoil("DELETE", "payloads", "lie")
    adapter = open_adapter(bucket.location, None, bucket.proxy.endpoint)
    assert trouble(delete_verified, adapter, PATH, soon()) is Trouble.NOT_DELETED


def test_a_closed_port_a_missing_bucket_and_a_wrong_secret_are_told_apart(s3, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        adapter = open_adapter("s3://cold", None, f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert {trouble(call, adapter, soon()) for call in CALLS.values()} == {Trouble.UNREACHABLE}
    adapter = open_adapter("s3://no-such-bucket/x", None, s3.endpoint)
    assert trouble(CALLS["list"], adapter, soon()) is Trouble.FAILED
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    adapter = open_adapter(s3.new_location(), None, s3.endpoint)
    assert trouble(CALLS["put"], adapter, soon()) is Trouble.DENIED


@pytest.mark.parametrize("location", ["s3://", "s3:///x", "s3://a b/x"])
def test_a_location_without_a_bucket_is_refused(location):
    with pytest.raises(gpucache.ConfigError, match="s3://BUCKET/PREFIX"):
        open_adapter(location, None, None)


def test_a_directory_keeps_its_limit_across_a_restart_and_always_takes_a_tombstone(tmp_path):
    def opened():
        return open_adapter(str(tmp_path), 2 * len(DATA), None)

    for name in "ab":
        opened().put(f"payloads/{name}", DATA, soon())
    adapter = opened()
    assert trouble(adapter.put, "payloads/c", b"x", soon()) is Trouble.FULL
    adapter.put("tombstones/c", b"x", soon())
    adapter.delete("payloads/a", soon())
    adapter.put("payloads/c", b"x", soon())


def test_what_a_killed_writer_left_is_never_listed_and_goes_once_it_is_old(tmp_path):
    adapter = open_adapter(str(tmp_path), None, None)
    adapter.put(PATH, DATA, soon())
    young, old = (tmp_path / "payloads" / f".gpucache-{digit * 32}" for digit in "01")
    for path in (young, old):
        path.write_bytes(b"half")
    os.utime(old, (0, time.time() - 2 * SETTLE_S))
    assert list(adapter.list("payloads", soon()).objects) == ["one"]
    assert (young.exists(), old.exists()) == (True, False)
