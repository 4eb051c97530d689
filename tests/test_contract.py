import dataclasses
import hashlib
import itertools
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from gpucache import EngineBlockContract
from gpucache.contract import decode, describe, encode, pack_keys
from gpucache.errors import InvalidArgument

FIELDS = {
    "model": "org/name", "revision": "r1", "dtype": "bfloat16",
    "layers": 2, "kv_heads": 8, "head_dim": 128, "block_tokens": 4,
    "tp_size": 2, "pp_size": 2, "cp_size": 2,
}  # fmt: skip
CHANGES = {
    "model": "org/other", "revision": "r2", "dtype": "float16", "layers": 3, "kv_heads": 4,
    "head_dim": 64, "block_tokens": 8, "layer_bytes": [1, 2], "tp_rank": 1, "tp_size": 4,
    "pp_rank": 1, "pp_size": 4, "cp_rank": 1, "cp_size": 4, "namespace": "n", "extra": {"a": 1},
}  # fmt: skip
CONTRACT = EngineBlockContract(**FIELDS)
TOKENS = list(range(100, 118))


def changed(**fields):
    return dataclasses.replace(CONTRACT, **fields)


@pytest.mark.parametrize("name", describe(CONTRACT))
def test_every_field_makes_another_contract(name):
    other = changed(**{name: CHANGES[name]})
    assert other != CONTRACT
    assert encode(other) != encode(CONTRACT)


def test_extra_counts_by_value_and_type_but_not_by_order():
    assert len({changed(extra={"a": value}) for value in (1, True, "1", 2)}) == 4
    assert len({changed(extra={"a": 1, "b": 2}), changed(extra={"b": 2, "a": 1})}) == 1


def test_other_spellings_make_an_equal_contract():
    assert changed(dtype="torch.bfloat16") == changed(dtype="BF16", layers=np.int8(2)) == CONTRACT
    assert changed(dtype=np.dtype("float16")) == changed(dtype="half")


def test_block_bytes_follow_the_formula_unless_layer_bytes_are_given():
    assert CONTRACT.block_bytes == 2 * 2 * 8 * 128 * 4 * 2
    assert changed(dtype="nf4", layer_bytes=np.array([3, 9])).block_bytes == 12


@pytest.mark.parametrize(
    "copy",
    [lambda c: pickle.loads(pickle.dumps(c)), dataclasses.replace, lambda c: decode(encode(c))],
)
def test_a_copy_is_equal_in_every_way(copy):
    original = changed(layer_bytes=[5, 6], extra={"engine": "é"})
    copied = copy(original)
    assert (copied, hash(copied), copied.block_bytes) == (original, hash(original), 11)
    assert copied.keys(TOKENS) == original.keys(TOKENS)


def test_a_contract_does_not_follow_later_changes_to_its_arguments():
    sizes, extra = [5, 6], {"a": 1}
    contract = changed(layer_bytes=sizes, extra=extra)
    sizes[0], extra["a"] = 7, 2
    assert (contract.layer_bytes, contract.extra) == ((5, 6), {"a": 1})


# The format of keys is a promise: it is spelt out here a second time.


def framed(*parts):
    return b"".join(len(part).to_bytes(8, "little") + part for part in parts)


def words(*numbers):
    return b"".join(number.to_bytes(8, "little", signed=True) for number in numbers)


def routed(texts):
    digests = [hashlib.sha256(text).digest() for text in texts]
    return [digests[run][:8] + each[8:] for run, each in zip([0, 1, 1, 1], digests, strict=True)]


SEED = framed(b"gpucache keys 1", b"org/name", b"r1", b"bfloat16", b"4", b"default")


def test_keys_from_tokens_have_the_promised_format():
    blocks = [words(*TOKENS[at : at + 4]) for at in (0, 4, 8, 12)]
    blocks[0] = SEED + framed(b"tokens", b"pepper", b"lora") + blocks[0]
    blocks[2] = words(-(2**63), 9, 5) + framed(b"picture") + blocks[2]
    keys = CONTRACT.keys(TOKENS, b"pepper", adapter="lora", media=[(9, 5, b"picture")])
    assert keys == routed(itertools.accumulate(blocks))


def test_keys_from_hashes_have_the_promised_format():
    texts = [SEED + framed(b"hashes") + each for each in (b"b\0\1", b"bab", b"i-7", b"i7")]
    assert CONTRACT.keys_from_hashes([b"\0\1", "ab", -7, np.uint64(7)]) == routed(texts)


def test_only_whole_blocks_have_keys_and_a_longer_prompt_keeps_them():
    keys = CONTRACT.keys(TOKENS)
    assert len(keys) == 4
    assert all(CONTRACT.keys(TOKENS[:count]) == keys[: count // 4] for count in range(18))


def test_a_token_changes_the_keys_from_its_block_on():
    keys, others = CONTRACT.keys(TOKENS), CONTRACT.keys([*TOKENS[:5], 0, *TOKENS[6:]])
    assert [a == b for a, b in zip(keys, others, strict=True)] == [True, False, False, False]


def test_salt_adapter_and_identity_change_every_key():
    terms = [{}, {"salt": "a"}, {"adapter": "a"}, {"salt": "ab"}, {"salt": "a", "adapter": "b"}]
    chains = [CONTRACT.keys(TOKENS, **each) for each in terms]
    names = ("model", "revision", "dtype", "namespace")
    chains += [changed(**{name: CHANGES[name]}).keys(TOKENS) for name in names]
    assert len({key[8:] for chain in chains for key in chain}) == 4 * len(chains)


def test_the_whole_media_hash_and_its_place_are_in_the_keys():
    stem = bytes(63)
    media = [[], [(5, 2, stem + b"a")], [(5, 2, stem + b"b")], [(6, 2, stem + b"a")]]
    chains = [CONTRACT.keys(TOKENS, media=each) for each in [*media, [(5, 3, stem + b"a")]]]
    assert [len(set(keys)) for keys in zip(*chains, strict=True)] == [1, 5, 5, 5]
    both = [(5, 1, "x"), (6, 1, "y")]
    assert CONTRACT.keys(TOKENS, media=both) == CONTRACT.keys(TOKENS, media=both[::-1])


def test_keys_are_equal_from_a_list_an_array_and_a_tensor():
    torch = pytest.importorskip("torch")
    forms = [np.array(TOKENS, kind) for kind in ("u1", ">i4", "u8")]
    forms += [range(100, 118), torch.tensor(TOKENS), torch.tensor(TOKENS).repeat_interleave(2)[::2]]
    assert all(CONTRACT.keys(form) == CONTRACT.keys(TOKENS) for form in forms)


@pytest.mark.parametrize("seed", ["1", "2"])
def test_keys_are_equal_in_another_process(seed):
    code = (
        f"import gpucache; c = gpucache.EngineBlockContract(**{FIELDS});"
        f"print(c.keys({TOKENS}, 's', media={{(1, 1, 'x'), (2, 1, 'y')}}),"
        "c.keys_from_hashes(['h']))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": seed}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    keys = CONTRACT.keys(TOKENS, "s", media=[(1, 1, "x"), (2, 1, "y")])
    assert printed == f"{keys} {CONTRACT.keys_from_hashes(['h'])}\n"


@pytest.mark.parametrize(
    "keys", [CONTRACT.keys(range(1200)), CONTRACT.keys_from_hashes(range(300))]
)
def test_routes_come_in_runs_that_grow_fourfold(keys):
    runs = [len(list(run)) for _, run in itertools.groupby(key[:8] for key in keys)]
    assert runs == [1, 3, 12, 48, 192, 44]


@pytest.mark.parametrize("step", [1, 2, 3, 7, 64, 299])
def test_a_chain_that_is_extended_has_the_keys_of_the_whole_chain(step):
    keys = []
    for start in range(0, 1100, step):
        keys += CONTRACT.keys_from_hashes(range(start, min(start + step, 1100)), after=keys)
    assert keys == CONTRACT.keys_from_hashes(range(1100))
    assert CONTRACT.keys_from_hashes([], after=keys) == []


@pytest.mark.parametrize("after", [5, bytes(64), iter([]), [b"short"] * 2])
def test_a_chain_is_extended_only_from_a_list_of_keys(after):
    with pytest.raises(InvalidArgument, match="key"):
        CONTRACT.keys_from_hashes([1], after=after)


def test_keys_are_equal_across_an_engines_ranks():
    rank = changed(tp_rank=1, pp_rank=1, cp_rank=1, layers=3, kv_heads=1, layer_bytes=[1, 2, 3])
    assert rank.keys(TOKENS) == CONTRACT.keys(TOKENS)
    assert rank.keys_from_hashes([1, 2]) == CONTRACT.keys_from_hashes([1, 2])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", ""), ("model", "a\x1b[2J\n"), ("model", "x" * 2000), ("revision", None),
        ("dtype", "nf4"), ("dtype", 2), ("dtype", "torch."), ("layers", 0), ("layers", True),
        ("layers", 2.0), ("head_dim", "128"), ("block_tokens", -1), ("tp_rank", 2),
        ("layer_bytes", [1]), ("layer_bytes", [1, 0]), ("layer_bytes", 5), ("layer_bytes", b"ab"),
        ("extra", [1]), ("extra", {1: 1}), ("extra", {"a": 0.5}), ("extra", {"a": "x" * 20_000}),
    ],
    ids=lambda value: ascii(value)[:20],
)  # fmt: skip
def test_a_bad_field_is_named_in_one_line(name, value):
    with pytest.raises(InvalidArgument, match=name) as raised:
        changed(**{name: value})
    assert str(raised.value).isprintable()


def test_a_block_has_a_largest_size():
    with pytest.raises(InvalidArgument, match="block_bytes"):
        changed(block_tokens=1 << 20)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("token_ids", each) for each in ("text", None, [[1, 2]], [[1], [2, 3]], [0.5], {1})],
        *[("token_ids", [each]) for each in (2**64 - 1, 2**70, -(2**63), True)],
        ("salt", 5),
        ("adapter", 5),
        *[("media", [each]) for each in (5, (0, 1), (-1, 1, "h"), (0, 0, "h"), (0, 1, b""))],
        *[("media", [(0, 1, each)]) for each in (7, None, np.arange(4))],
    ],
)
def test_a_bad_argument_for_keys_is_named(name, value):
    with pytest.raises(InvalidArgument, match=name.partition("_")[0]):
        CONTRACT.keys(**{"token_ids": TOKENS, name: value})


@pytest.mark.parametrize("hashes", ["abc", b"abc", None, [b""], [None], [0.5], [(1, 2)]])
def test_bad_hashes_are_refused(hashes):
    with pytest.raises(InvalidArgument, match="hash"):
        CONTRACT.keys_from_hashes(hashes)


@pytest.mark.parametrize("keys", [bytes(32), [bytes(31), bytes(33)], ["k" * 32], [1], None])
def test_bad_keys_are_refused(keys):
    with pytest.raises(InvalidArgument, match="key"):
        pack_keys(keys)


@pytest.mark.parametrize(
    "data", [b"", b"\xff", b"[]", b"{}", b'{"\\u001b":1}', b"[" * 16000], ids=len
)
def test_what_is_not_a_contract_does_not_decode(data):
    with pytest.raises(InvalidArgument, match="not a contract") as raised:
        decode(data)
    assert str(raised.value).isprintable()


@pytest.mark.parametrize("first", [1, -1, 2**63 - 1])
def test_a_list_of_mixed_integers_gives_the_keys_of_an_array(first):
    tokens = [first, np.uint64(2), np.int8(3), 4]
    assert CONTRACT.keys(tokens) == CONTRACT.keys(np.array([first, 2, 3, 4]))
