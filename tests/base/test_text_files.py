"""Each small file that people write or copy, through its real reader."""

import gzip
import re
import tracemalloc

import pytest

from gpucache.cli.engine_spike.abi_file import read_abi
from gpucache.cold.keyring import Keyring
from gpucache.errors import ConfigError
from gpucache.membership.opening import open_directory
from gpucache.server import settings

SHARD = '[[shard]]\nname = "{0}"\naddress = "{0}:1"\n'
ABI = """{
"model": "m", "revision": "1", "dtype": "fp16", "extra": {"order": "NHD"},
"layers": 2, "kv_heads": 2, "head_dim": 16, "block_tokens": 16
}"""
FILES = {
    "config": (settings.load, 'host_memory = "8G"\n[leases]\nseconds = 5\n'),
    "snapshot": (lambda path: open_directory(path).read(), SHARD.format("a")),
    "abi": (read_abi, ABI),
    "key": (Keyring.read, f'{{"format": 1,\n"keys": {{"0": "{"a" * 64}", "1": "{"b" * 64}"}}}}'),
}
FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: f"\n{text}".replace("\n", "\n \n\n").encode(),
    "gzip": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")),
}


@pytest.fixture
def read(tmp_path):
    def read(kind, data):
        (path := tmp_path / "file").write_bytes(data if isinstance(data, bytes) else data.encode())
        return FILES[kind][0](path)

    return read


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_the_clean_result_however_it_was_saved(read, kind, form):
    _, text = FILES[kind]
    assert read(kind, FORMS[form](text)) == read(kind, text)


@pytest.mark.parametrize("size", ["8G", "8GB", "8 GiB"])
def test_a_config_takes_a_size_in_each_spelling(read, size):
    assert read("config", f'host_memory = "{size}"').host_memory == 8 << 30


@pytest.mark.parametrize(
    ("kind", "text", "told"),
    [
        ("config", "\nleases.second = 1", "2: unknown key 'second'; did you mean 'seconds'?"),
        ("config", "\ncold = {Size = 1}", "2: unknown key 'Size'; did you mean 'size'?"),
        ("config", "# tenant = 1\n[tenant.a]\n[tenant.b]", "2: unknown key 'tenant'; did you"),
        ("config", "[cold]\nsize = 1\n[tenants.a]\nsize = 1", "4: unknown key 'size'; use one"),
        ("config", 'name = "a"\n[cold]\n"name" = "a"', "3: unknown key 'name'; move it above"),
        ("config", "acl = [\n{tenant = 'a'},\n{tenent = 'a'},\n]", "3: unknown key 'tenent'"),
        ("snapshot", f"epoch = 1\n{SHARD.format('a')}epoch = 2", "5: unknown key 'epoch'; move"),
        ("abi", ABI.replace('"layers"', '"order"'), "3: unknown key 'order'"),
        ("abi", ABI.replace("head_dim", "head_dims"), "3: unknown key 'head_dims'; did you mean"),
    ],
    ids=range(9),
)
def test_an_unknown_key_gets_its_own_line_and_the_nearest_valid_one(read, kind, text, told):
    with pytest.raises(ConfigError, match=re.escape(f"file: line {told}")):
        read(kind, text)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("a." * 100_000 + "a = 1", "nested more than 32"),
        ("x = {" + "'a' . \"b\"." * 40_000 + "a = 1}", "nested more than 32"),
        ("epoch = " + "{a.a.a.a.a.a.a.a = " * 200 + "1" + "}" * 200, "nested more than 32"),
        ("epoch = " + "[" * 5000, "nested more than 32"),
        ("epoch = 0x" + "f" * 5000, "64 bits"),
        ("['at line 99']\n" * 2, "Cannot declare"),
        (f"[{'a' * 9000}]\n" * 2, "Cannot declare"),
        (gzip.compress(b"epoch = 1")[:-3], "cut short"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("kind", ["config", "snapshot"])
def test_toml_that_would_stall_or_break_python_gets_a_short_refusal(read, kind, text, told):
    with pytest.raises(ConfigError, match=told) as refusal:
        read(kind, text)
    assert len(str(refusal.value)) < 1000


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_not_unpacked_past_its_limit(read, kind):
    packed = gzip.compress(b"\n" * (1 << 20)) * 50  # Packed, this is within every limit.
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=r"at most|not a cold key"):
            read(kind, packed)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_deeply_nested_key_file_is_refused(read):
    with pytest.raises(ConfigError, match="not a cold key file"):
        read("key", '{"x": ' + "[" * 5000)


def test_a_private_key_given_as_the_config_is_not_shown(read):
    with pytest.raises(ConfigError, match="not TOML") as refusal:
        read("config", "# PRIVATE KEY\nc2VjcmV0")
    assert "c2VjcmV0" not in str(refusal.value)
