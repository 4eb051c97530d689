import logging
import os
import re
import socket
import subprocess
import sys
import threading

import pytest

import gpucache
from gpucache.security.authority import Authority
from gpucache.transport.shared import packets
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.footprint import client_threads
from tests.support.module_server import module_server
from tests.support.servers import eventually

CONTRACT = contract_of(4096)
KEYS = chain(CONTRACT, 4)
BLOCKS = blocks_for(CONTRACT, KEYS)

server = module_server("64MiB")


def path_taken(client):
    with client:
        cache = client.cache(CONTRACT)
        assert cache.put(KEYS, BLOCKS) == 4
        assert cache.get(KEYS) == BLOCKS
        return "shared" if client.stats.shared_bytes_read else "tcp"


def pem_parts(pem):
    """Key, certificate and CA."""
    parts = re.findall(rb"-----BEGIN.*?-----END [A-Z ]+-----\n", pem, re.DOTALL)
    return sorted(parts, key=lambda part: b"KEY-----" not in part)


def test_with_no_arguments_it_follows_the_local_server_to_a_new_port(start_server):
    state_dir = os.environ["GPUCACHE_STATE_DIR"]
    first = start_server("64MiB", state_dir=state_dir)
    with gpucache.connect(timeout=60) as client:
        assert client.cache(CONTRACT).put(KEYS, BLOCKS) == 4
        first.close()
        start_server("64MiB", state_dir=state_dir)
        eventually(lambda: client.cache(CONTRACT).put(KEYS, BLOCKS) == 4)
        assert path_taken(client) == "shared"


def test_the_environment_names_the_server_and_arguments_override_it(server, monkeypatch):
    monkeypatch.setenv("GPUCACHE_ADDRESS", server.address)
    monkeypatch.setenv("GPUCACHE_CREDENTIALS", str(server.credentials))
    assert path_taken(gpucache.connect(timeout=60)) == "shared"
    monkeypatch.setenv("GPUCACHE_ADDRESS", "not an address")
    monkeypatch.setenv("GPUCACHE_CREDENTIALS", "no such file")
    assert path_taken(server.connect(data_path="tcp", timeout=60)) == "tcp"


def test_with_nothing_to_go_by_it_says_what_to_set(server):
    with pytest.raises(gpucache.ConfigError, match="GPUCACHE_ADDRESS"):
        gpucache.connect()
    with pytest.raises(gpucache.AuthenticationError, match="GPUCACHE_CREDENTIALS"):
        gpucache.connect(server.address)


def test_credentials_may_be_a_directory(server, tmp_path):
    parts = pem_parts(server.credentials.read_bytes())
    files = dict(zip(["tls.key", "tls.crt", "ca.crt"], parts, strict=True))
    for name, part in files.items():
        (tmp_path / name).write_bytes(part)
    for name, part in files.items():
        (tmp_path / name).unlink()
        with pytest.raises(gpucache.AuthenticationError, match=name):
            gpucache.connect(server.address, tmp_path)
        (tmp_path / name).write_bytes(part)
    assert path_taken(gpucache.connect(server.address, tmp_path, timeout=60)) == "shared"


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("", "not an unencrypted PEM key"),
        ("Kca", "not an unencrypted PEM key that matches"),
        ("kc", "holds no CA"),
        ("KCA", "is not trusted"),
        ("KCa", "refused our certificate"),
    ],
)
def test_wrong_credentials_are_one_clear_error(server, tmp_path, recipe, words):
    """Small letters are our key, certificate and authority; capitals are another authority's."""
    pems = server.credentials.read_bytes(), Authority.create().client_credentials("default")
    parts = dict(zip("kcaKCA", pem_parts(pems[0]) + pem_parts(pems[1]), strict=True))
    (path := tmp_path / "wrong.pem").write_bytes(b"".join(parts[letter] for letter in recipe))
    before = client_threads()
    with pytest.raises(gpucache.AuthenticationError, match=words) as raised:
        gpucache.connect(server.address, path, timeout=60)
    assert "\n" not in str(raised.value)
    eventually(lambda: client_threads() <= before)


def test_a_key_given_in_place_of_its_path_is_not_repeated(server):
    with pytest.raises(gpucache.InvalidArgument, match="path of a PEM file") as raised:
        gpucache.connect(server.address, server.credentials.read_text())
    assert "BEGIN" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("timeout", each) for each in (0, -1, float("nan"), float("inf"), None, "5", True)],
        *[("data_path", each) for each in ("rdma", None)],
        *[("address", each) for each in ("", 7380, "localhost", "a b:1", "127.0.0.1:65536")],
        *[("credentials", each) for each in ("", b"x", "a\0b", "~no-such-user/x", "x" * 5000)],
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_wrong_argument_is_one_clear_error(server, name, value):
    arguments = {"address": server.address, "credentials": server.credentials, name: value}
    with pytest.raises(gpucache.Error, match=name) as raised:
        gpucache.connect(**arguments)
    assert "\n" not in str(raised.value)


def test_the_socket_may_have_another_path_and_a_long_one(start_server, tmp_path, monkeypatch):
    path = tmp_path / ("d" * 120) / "server.sock"
    server = start_server("64MiB", config=f'socket = "{path}"')
    assert path_taken(server.connect(timeout=60)) == "shared"
    mounted = path.parent.rename(tmp_path / "mounted")
    assert path_taken(server.connect(timeout=60)) == "tcp"
    monkeypatch.setenv("GPUCACHE_SOCKET", str(mounted / path.name))
    assert path_taken(server.connect(timeout=60)) == "shared"


def test_without_the_socket_auto_says_so_once_and_shared_is_refused(
    server, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "gpucache")
    monkeypatch.setenv("GPUCACHE_SOCKET", str(tmp_path / "absent"))
    assert path_taken(server.connect(timeout=60)) == "tcp"
    assert ["over TCP" in each for each in caplog.messages] == [True]
    with pytest.raises(gpucache.Unavailable, match=r"data_path='shared'.*GPUCACHE_SOCKET"):
        server.connect(data_path="shared", timeout=60)


def test_a_socket_that_hangs_up_leaves_the_lanes_usable(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUCACHE_SOCKET", "rude")

    def hang_up():
        with listener.accept()[0] as accepted:
            accepted.recv(4096)

    with packets.new_socket() as listener:
        listener.bind("rude")
        listener.listen()
        threading.Thread(target=hang_up, daemon=True).start()
        assert path_taken(server.connect(timeout=60)) == "tcp"


def test_a_name_is_resolved_for_control_only(server, monkeypatch):
    resolve, names = socket.getaddrinfo, []

    def resolve_ours(host, *rest):
        names.append(host)
        return resolve("127.0.0.1", *rest)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_ours)
    address = server.address.replace("127.0.0.1", "cache.invalid")
    client = gpucache.connect(address, server.credentials, data_path="tcp", timeout=60)
    assert path_taken(client) == "tcp"
    assert names.count("cache.invalid") == 1


def test_importing_gpucache_loads_nothing_heavy():
    code = "import gpucache, sys; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "gpucache" in loaded
    assert not {"trio", "boto3", "torch", "cuda"}.intersection(loaded)
