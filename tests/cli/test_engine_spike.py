import json
import os
from pathlib import Path

import pytest

import gpucache
from gpucache.cli.main import main
from gpucache.client.pages.cpu import CpuPages
from gpucache.security.state_directory import State
from tests.cli.commands import CONTRACT_FIELDS, command, complaint, contract
from tests.support.forked import ForkedServer
from tests.support.manual import snippets

FIELDS = CONTRACT_FIELDS | {"extra": {"order": "NHD", "scaled": True}}
MLA = CONTRACT_FIELDS | {"model": "org/mla", "layer_bytes": [576, 640]}
TEXT = json.dumps(FIELDS, indent=2)
CONFIG = """
[[acl]]
identity = "default"
tenant = "ours"
permissions = ["read", "write", "map"]
[[acl]]
identity = "reader"
tenant = "ours"
namespaces = ["default", "empty"]
permissions = ["read"]
[[acl]]
identity = "writer"
tenant = "ours"
permissions = ["write"]
[[acl]]
identity = "outsider"
tenant = "theirs"
permissions = ["read", "operate"]
"""


@pytest.fixture(scope="module")
def with_blocks():
    with ForkedServer("64MiB", config=CONFIG) as server, server.connect(timeout=60) as client:
        for fields in (FIELDS, MLA, FIELDS | {"namespace": "secret"}):
            cache = client.cache(contract(**fields))
            assert cache.put([os.urandom(32)], [os.urandom(cache.contract.block_bytes)]) == 1
        state = State(server.state_dir)
        for identity in ("reader", "writer", "outsider"):
            state.issue(identity)
        yield server


@pytest.fixture
def spike(with_blocks, tmp_path, capsys):
    def run(abi, *flags, identity="reader"):
        file = tmp_path / "abi.json"
        file.write_bytes(abi if isinstance(abi, bytes) else json.dumps(abi).encode())
        credentials = with_blocks.credentials.with_name(f"{identity}.pem")
        where = ["--address", with_blocks.address, "--credentials", str(credentials)]
        status = main(["engine-spike", str(file), *where, *flags])
        out, err = capsys.readouterr()
        assert len(err.splitlines()) == bool(status)
        return status, out, err

    return run


@pytest.mark.parametrize("identity", ["default", "reader"])
@pytest.mark.parametrize(("fields", "size"), [(FIELDS, 4096), (MLA, 1216)])
def test_a_true_statement_imports_a_stored_block(spike, fields, size, identity):
    status, out, _ = spike(fields, "--json", identity=identity)
    report = json.loads(out)
    assert (status, report["compatible"], report["imported_bytes"]) == (0, True, size)
    assert gpucache.EngineBlockContract(**report["stored"]) == contract(**fields)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model": "org/other"}, ["model"]),
        ({"revision": "two"}, ["revision"]),
        ({"dtype": "bfloat16"}, ["dtype"]),
        ({"layers": 3}, ["layers"]),
        ({"kv_heads": 4, "head_dim": 8}, ["kv_heads", "head_dim"]),
        ({"block_tokens": 32}, ["block_tokens"]),
        ({"layer_bytes": [2048, 2048]}, ["layer_bytes"]),
        ({"tp_rank": 1, "tp_size": 2}, ["tp_rank", "tp_size"]),
        ({"extra": {"scaled": 1}}, ["extra.order", "extra.scaled"]),
    ],
)
def test_a_false_statement_fails_and_names_the_fields(spike, changes, named):
    status, out, err = spike(FIELDS | changes, "--json")
    report = json.loads(out)
    assert (status, report["compatible"], report["imported_bytes"]) == (1, False, 0)
    assert [each["field"] for each in report["differences"]] == named
    assert all(f"{name} is " in err for name in named)


def test_the_command_exits_non_zero_with_both_values(with_blocks, tmp_path):
    (file := tmp_path / "abi.json").write_text(json.dumps(FIELDS | {"head_dim": 32}))
    line = complaint(command("engine-spike", file, server=with_blocks))
    assert "head_dim is 32 in the file but 16 in the nearest stored contract" in line


def test_a_load_that_leaves_the_page_unwritten_fails(spike, monkeypatch):
    monkeypatch.setattr(CpuPages, "copying", lambda *_: memoryview(b""))
    status, _, err = spike(FIELDS)
    assert status == 1 and "differs between load and get" in err


@pytest.mark.parametrize(
    ("identity", "namespace", "told"),
    [
        ("outsider", "default", "nothing is stored"),
        ("reader", "empty", "nothing is stored"),
        ("reader", "secret", "may not use the namespace"),
        ("writer", "default", "lacks the permission 'read'"),
    ],
)
def test_nobody_learns_of_blocks_that_they_may_not_read(spike, identity, namespace, told):
    status, out, err = spike(FIELDS | {"namespace": namespace}, "--json", identity=identity)
    assert (status, out) == (1, "") and told in err


@pytest.mark.parametrize(
    "abi",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        FIELDS | {"layers": "2", "kv_heads": 2.0, "dtype": "torch.float16"},
        FIELDS | {"layer_bytes": None, "namespace": None, "block_bytes": 4096},
    ],
    ids=range(4),
)
def test_a_file_is_read_as_people_write_it(spike, abi):
    status, out, _ = spike(abi)
    assert status == 0 and out.startswith("compatible")


@pytest.mark.parametrize(
    ("abi", "told"),
    [
        (b"", "line 1, column 1"),
        (TEXT.replace("\n}", ",\n}").encode(), "trailing commas"),
        (b'{"model": "caf\xe9"}', "save it as UTF-8"),
        (b'{"layers": 1, "layers": 2}', "'layers' is given 2 times"),
        (b"[" * 100_000, "too deeply nested"),
        (b" " * (2 << 20), "at most 1 MiB"),
        ([FIELDS], "one JSON object"),
        (FIELDS | {"num_kv_heads": 2}, "did you mean 'kv_heads'"),
        (FIELDS | {"\x1b[2J": 2}, r"unknown key '\x1b[2J'"),
        ({"model": "m", "dtype": "fp16"}, "lacks revision, layers, kv_heads"),
        (FIELDS | {"layers": 2.5}, "layers must be a whole number"),
        (FIELDS | {"block_bytes": 2048}, "block_bytes is 2048, but the other fields make 4096"),
    ],
    ids=range(12),
)
def test_a_wrong_file_gets_one_line_that_names_the_cause(spike, abi, told):
    status, _, err = spike(abi)
    assert status == 1 and "abi.json" in err and told in err


def test_the_manual_s_session_goes_as_shown(with_blocks, reader, monkeypatch):
    monkeypatch.setenv("GPUCACHE_STATE_DIR", str(with_blocks.state_dir))
    [abi] = snippets("docs/client.md#checking-a-block-abi", "json")
    Path("abi.json").write_text(abi.text)
    Path("wide-heads.json").write_text(json.dumps(json.loads(abi.text) | {"head_dim": 32}))
    reader.follow("docs/client.md#checking-a-block-abi")
