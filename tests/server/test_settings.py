import dataclasses
import datetime
import re

import pytest

import gpucache
from gpucache.security import authority
from gpucache.server import settings
from tests.support.manual import text_of

CONFIG = """\
host_memory = "1.5 GiB"
socket = "run/shared.sock"

[leases]
seconds = 5

[tenants.chat]
bytes_per_second = 1024

[[acl]]
identity = "engine"
tenant = "chat"
permissions = ["read"]
"""
ENTRY = '[[acl]]\nidentity = "a"\ntenant = "t"\n'
READER = ENTRY + 'permissions = ["read"]\n'


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **flags):
        (path := tmp_path / "config.toml").write_bytes(text.encode(encoding))
        return settings.load(path, **flags)

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(load, tmp_path, encoding, newline):
    assert load(CONFIG.replace("\n", newline), encoding) == settings.Settings(
        host_memory=3 << 29,
        socket=tmp_path / "run/shared.sock",
        leases=settings.LeaseSettings(seconds=5),
        tenants={"chat": settings.TenantLimits(bytes_per_second=1024)},
        acl=(settings.AclEntry("engine", "chat", frozenset(["read"])),),
    )


def test_a_flag_overrides_the_file_even_with_zero(load):
    found = load('gpu_memory = "1GiB"\nhost_memory = "1GiB"', gpu_memory=0, host_memory=None)
    assert (found.gpu_memory, found.host_memory) == (0, 1 << 30)


def test_an_empty_acl_is_not_the_default_one(load):
    assert load("acl = []").acl == ()
    assert [entry.identity for entry in load("").acl] == ["default"]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("\n[leases]\nsecond = 1", "line 3: unknown key 'second'; did you mean 'seconds'?"),
        ('[leases]\nhost_memory = "1GiB"', "move it above the first [table]"),
        (READER + 'namespace = ["a"]', "did you mean 'namespaces'?"),
        ("listen =\u00a0'a:1'", r"listen =\xa0"),
        ("listen = 'a", "not TOML"),
        ("host_memory = 1.5", 'not a size like "8GiB" - at `host_memory`'),
        ("host_memory = true", "not a size"),
        ('leases.client_bytes = "9999TiB"', "is over 1024 TiB"),
        ("leases.client_bytes = 0", "above 0"),
        ("leases.seconds = nan", "leases.seconds"),
        ('state_dir = ""', "not a path"),
        ('socket_group = "a\\u0000"', "invisible"),
        ('[acl]\nidentity = "a"', "[[acl]]"),
        (ENTRY, "permissions"),
        (ENTRY + 'permissions = ["reed"]', "use read, write, invalidate, map, operate"),
        (ENTRY + 'permissions = ["read", "map"]', "take 'map' away"),
        (ENTRY + 'permissions = ["read", "write", "map"]\nnamespaces = ["a"]', "take 'map' away"),
        (READER + 'namespaces = ["prod-*"]', "no patterns"),
        (READER.replace('"t"', '"t\u200b"'), r"'t\u200b' has an invisible"),
        (READER.replace('"a"', '"a "'), "invisible"),
        (READER * 2, "twice"),
        (READER + "[tenants.T]", "the ACL has 't'"),
        (READER + "[tenants.t]\nbytes_per_second = 0", "above 0"),
    ],
)
def test_a_wrong_value_is_refused_with_its_cause(load, text, why):
    with pytest.raises(gpucache.ConfigError, match=re.escape(why)):
        load(text)


def test_credentials_that_no_client_would_accept_are_refused(load, tmp_path, monkeypatch):
    ca = authority.Authority.create()
    (tmp_path / "good.pem").write_bytes(ca.server_credentials())
    (tmp_path / "client.pem").write_bytes(ca.client_credentials("engine"))
    monkeypatch.setattr(authority, "_LIFETIME", datetime.timedelta(hours=-1))
    (tmp_path / "old.pem").write_bytes(ca.server_credentials())
    assert load('credentials = "good.pem"').credentials == tmp_path / "good.pem"
    for name, why in (("client", "not for servers"), ("old", "expired on")):
        with pytest.raises(gpucache.AuthenticationError, match=why):
            load(f'credentials = "{name}.pem"')


@pytest.mark.parametrize(
    ("kind", "page"),
    [
        (settings.Settings, "operating"),
        (settings.LeaseSettings, "operating"),
        (settings.TenantLimits, "security"),
        (settings.AclEntry, "security"),
    ],
)
def test_every_key_is_in_the_manual(kind, page):
    for key in (each.name for each in dataclasses.fields(kind)):
        assert re.search(rf"`[\w.\[]*\b{key}\b", text_of(f"docs/{page}.md")), key


@pytest.mark.parametrize("place", ["s3:/b/p", "s3:b", "S3://b/p", "gs:/b", " s3://b"])
def test_a_mistyped_bucket_is_not_taken_for_a_directory(tmp_path, place):
    (tmp_path / "config.toml").write_text(f'[cold]\nlocation = "{place}"')
    for config, flag in ((tmp_path / "config.toml", None), (None, place)):
        with pytest.raises(gpucache.ConfigError, match="s3://BUCKET/PREFIX or a directory"):
            settings.load(config, cold=flag)
