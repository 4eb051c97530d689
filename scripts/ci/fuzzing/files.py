"""Files that people write or copy, and the words of a command line."""

import os
import tomllib
from collections.abc import Callable
from pathlib import Path

from fuzzing.mutations import as_json, as_toml, reencoded
from fuzzing.parser import Parser
from fuzzing.wire import CONTRACTS
from gpucache.base import linux
from gpucache.base.sizes import format_size, parse_size
from gpucache.cli.engine_spike.abi_file import read_abi
from gpucache.cli.size.layers import kv_dtype_of, layers_of
from gpucache.cli.size.model_config import read_config
from gpucache.cli.size.prefill import operations_per_token
from gpucache.cold.keyring import Keyring
from gpucache.errors import ConfigError
from gpucache.measuring.trace import read_trace
from gpucache.membership.etcd import EtcdDirectory
from gpucache.membership.snapshot_text import from_text, to_text
from gpucache.security.revocations import Issued, Revocations
from gpucache.server import settings
from gpucache.transport.addresses import Address

_SHAPE = {"num_hidden_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "ffn_dim": 8}
_LATENT = {"qk_nope_head_dim": 8, "v_head_dim": 8, "index_topk_pattern": "FS"}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"], "conv_L_cache": 3}
_MODELS = [
    {"model_type": "gemma3", "dtype": "float16", "text_config": {"per_layer_config": {"1": {}}}},
    {"model_type": "deepseek_v32", **_SHAPE, **_LATENT},
    {"model_type": "lfm2", "quantization_config": {}, **_SHAPE, **_CONVOLUTION},
]
# No sample sets `credentials`, because the loader would open whatever path a mutation made.
_CONFIGS = [
    b"""\
listen = "127.0.0.1:7380"
host_memory = "8 GiB"  # for blocks
state_dir = "~/state"
log_format = "json"
gpus = ["GPU-1"]
leases.seconds = 5.5
membership = "fleet.toml"
name = "a"
""",
    b"""\
[tenants.chat]
items_per_second = 1000
memory = 8192

[[acl]]
identity = 'engine'
tenant = "chat"
permissions = ["read", "write", "map"]
namespaces = ["*"]
""",
    b'metrics = "[::1]:9000"\n[cold]\nlocation = "cold"\nsize = "1T"\nretention_seconds = 60\n',
]
_SNAPSHOT = b"""\
format = 1
epoch = 3
[[shard]]
name = "a"
address = "cache-a:7380"
[[shard]]
name = "b"
address = "[fd00::2]:7380"
weight = 2
"""
_TRACE = [
    {"timestamp": 0, "input_length": 1100, "hash_ids": [0, 1, 2]},
    {"input_length": 512, "hash_ids": [0]},
]
_KEY_ID = "0123456789abcdef" * 4
_REVOKED = {"format": 1, "revoked": [{"identity": "a", "key": _KEY_ID}, {"identity": "b"}]}
_ISSUE = {"identity": "a", "key": _KEY_ID, "issuer": "CN=ca", "expires": "2030-01-01T00:00:00Z"}
_COLD_KEY = {"format": 1, "keys": {"0": _KEY_ID, "1": _KEY_ID}}


def parsers(scratch: Path) -> list[Parser]:
    path = scratch / "input"
    path.symlink_to(f"/proc/self/fd/{(fd := linux.memfd('input'))}")

    def from_file(read: Callable[[Path], object]) -> Callable[[bytes], object]:
        def parse(data: bytes) -> object:
            os.ftruncate(fd, os.pwrite(fd, data, 0))
            return read(path)

        return parse

    def of_toml(name: str, parse: Callable[[bytes], object], texts: list[bytes]) -> Parser:
        values = [tomllib.loads(each.decode()) for each in texts]
        return Parser(name, parse, ConfigError, values, as_toml, 30, texts, reencoded)

    def of_json(name: str, read: Callable[[Path], object], *values: object) -> Parser:
        return Parser(name, from_file(read), ConfigError, values, as_json, 25, wrap=reencoded)

    def of_word(name: str, parse: Callable[[str], object], *words: bytes) -> Parser:
        return Parser(name, lambda data: parse(os.fsdecode(data)), ConfigError, words, weight=20)

    trace = from_file(lambda path: read_trace(path, 512))
    return [
        of_toml("configs", from_file(settings.load), _CONFIGS),
        of_toml("snapshots", _read_snapshot, [_SNAPSHOT]),
        Parser("traces", trace, ConfigError, [_TRACE], _as_lines, 40, wrap=reencoded),
        of_json("abi-files", read_abi, CONTRACTS[0] | {"block_bytes": 4096}, CONTRACTS[1]),
        of_json("model-configs", _size_model, *_MODELS),
        of_json("cold-keys", lambda path: Keyring.read(path).cluster_id, _COLD_KEY),
        of_json("revocations", lambda path: Revocations.read(path).to_json(), _REVOKED),
        of_json(
            "issued-keys",
            lambda path: Issued.read(path).to_json(),
            {"format": 1, "issued": [_ISSUE]},
        ),
        of_word("sizes", lambda text: format_size(parse_size(text)), b"8GiB", b"1.5 g", b"4096"),
        of_word("addresses", _read_address, b"cache-a.example:7380", b"[fe80::1%eth0]:1"),
        of_word("etcd-urls", EtcdDirectory, b"etcd://a:2379,[::1]:2379/gpucache/a%20b?"),
    ]


def _as_lines(value: object) -> bytes:
    return b"\n".join(map(as_json, value if isinstance(value, list) else [value]))


def _size_model(path: Path) -> None:
    config = read_config(path)
    operations_per_token(layers_of(config, kv_dtype_of(config)), 8192)


def _read_snapshot(data: bytes) -> None:
    snapshot = from_text(data, "the snapshot")
    assert from_text(to_text(snapshot), "its text") == snapshot


def _read_address(text: str) -> None:
    address = Address.parse(text)
    assert Address.parse(str(address)) == address
