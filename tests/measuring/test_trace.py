import gzip

import pytest

import gpucache
from gpucache.measuring import trace

LINES = [
    '{"timestamp": 0, "input_length": 1600, "output_length": 5, "hash_ids": [0, 1, 2, 3]}',
    '{"timestamp": 9, "input_length": 1024, "output_length": 7, "hash_ids": [0, 1]}',
    '{"timestamp": 9, "input_length": 100, "output_length": 7, "hash_ids": [4]}',
]
TEXT = "\n".join(LINES) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(data, block_tokens=512):
        (path := tmp_path / "trace").write_bytes(data)
        return trace.read_trace(path, block_tokens)

    return read


FORMS = {
    "plain": TEXT.encode(),
    "no last newline": TEXT.strip().encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "joined files with boms": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "utf-16": TEXT.encode("utf-16"),
    "blank lines": ("\n" + TEXT.replace("\n", "\n \t\n")).encode(),
    "gzip": gzip.compress(TEXT.encode("utf-8-sig")),
    "nan in another field": TEXT.replace('"timestamp": 9', '"timestamp": NaN').encode(),
    "numbers from a data frame": TEXT.replace("1600", "1600.0").replace("1024", '"1024"').encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_trace_gives_its_whole_blocks_however_it_was_saved(read, form):
    assert read(FORMS[form]) == [[0, 1, 2], [0, 1], []]


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ('{"input_length": 512, "hash_ids": [1', "bad JSON at column"),
        ('{"input_length": 512}', "hash_ids"),
        ('{"input_length": -1, "hash_ids": []}', "input_length"),
        (f'{{"input_length": {10**4000}, "hash_ids": []}}', "input_length"),
        ('{"input_length": 512, "hash_ids": [1.5]}', r"hash_ids\[0\]"),
        ('{"input_length": 512, "hash_ids": [true]}', r"hash_ids\[0\]"),
        ('{"input_length": 48, "hash_ids": [1, 2, 3]}', "--block-tokens"),
        ("[" * 100_000, "one request a line"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_line_is_named_by_its_number(read, line, why):
    with pytest.raises(gpucache.ConfigError, match=f"line 5: .*{why}"):
        read(f"{TEXT}\n{line}\n".encode())


def test_a_trace_may_have_its_own_block_size(read):
    assert read(b'{"input_length": 40, "hash_ids": [1, 2, 3]}', block_tokens=16) == [[1, 2]]


@pytest.mark.parametrize(
    ("data", "why"), [(b"\n", "holds no request"), (FORMS["gzip"][:-12], "cannot read")]
)
def test_an_empty_or_cut_file_is_refused(read, data, why):
    with pytest.raises(gpucache.ConfigError, match=why):
        read(data)


@pytest.mark.parametrize(("limit", "why"), [("MAX_BLOCKS", "split it"), ("MAX_LINE_CHARS", "over")])
def test_a_trace_past_a_limit_is_refused(read, monkeypatch, limit, why):
    monkeypatch.setattr(trace, limit, 4)
    with pytest.raises(gpucache.ConfigError, match=why):
        read(TEXT.encode())


def test_an_id_after_another_prefix_is_another_block(read):
    passages = [[0, 1, 2], [0, 2, 1], [0, 2, 1], [1, 1, 2], [0, 1, 2]]
    lines = (f'{{"input_length": 1536, "hash_ids": {ids}}}\n' for ids in passages)
    first, swapped, again, other, last = read("".join(lines).encode())
    assert first == last == [0, 1, 2]
    assert swapped == again and swapped[0] == 0
    assert len({*first, *swapped, *other}) == 8
