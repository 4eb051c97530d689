"""Small changes to bytes and to plain values, and encoders that will write any such value."""

import gzip
import json
import random
import re
from typing import Any

import msgpack

MAX_BYTES = 64 << 10

_NUMBERS = [0, 1, -1, 2, 255, 4095, 4096, 65_536, 2**20, 2**30, 2**31, 2**32 - 1, 2**32]
_NUMBERS += [2**50, 2**63 - 1, 2**63, 2**64 - 1, -(2**63)]
_ODD_VALUES: list[Any] = [
    *_NUMBERS,
    *(None, True, False, 0.5, 16.0, 1e308, float("inf"), float("nan"), 10**400),
    *("", " ", "*", "16", "8G", "\0", "\x1b[2J", "\ud800", "\U0001f600" * 300, "x" * 5000),
    *(b"", bytes(7), bytes(16), b"\xff" * 32, bytes(9000)),
    *([], [[]], [0], [""], [{}], [0] * 65, {}, {"": {}}, {"a": 1}),
]
_TOKENS = [
    *(bytes([each]) for each in b"\0\t\n\r \"#%'*,-./0:=?[\\]{}~\x7f\x80\x91\xc1\xff"),
    *(b"[[", b"]]", b"a.", b'"a".', b'{"a":', b"{a=", b'"""', b"\\u0000", b"\\ud800", b"\r\n"),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\xc2\xa0", b"\xed\xa0\x80", b"\x1f\x8b", b"\x81\xa1a"),
    *(b"1e999", b"nan", b"null", b"0x", b"1979-05-27T07:32:00Z", b"9" * 5000),
    # These are the headers of msgpack's longest string, bytes, array, map and extension.
    *(bytes([kind]) + b"\xff" * 4 for kind in b"\xdb\xc6\xdd\xdf\xc9"),
]
_DIGITS = re.compile(rb"[0-9]+")
_LITERALS = [b"0x" + b"f" * 5000, b"9" * 5000, b"1e999", *(b"%d" % each for each in _NUMBERS)]


def of_bytes(rng: random.Random, sample: bytes) -> bytes:
    data = bytearray(sample)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, span = rng.randint(0, len(data)), rng.choice([1, 1, 2, 4, 8, 32])
        match rng.randrange(9):
            case 0 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at : at + span] = rng.randbytes(span)
            case 2:
                del data[at : at + span]
            case 3:
                del data[at:]
            case 4:
                data[at : at + span] = (rng.choice(_NUMBERS) % 256**span).to_bytes(span, "little")
            case 5:
                start = rng.randint(0, len(sample))
                data[at:at] = sample[start : start + 4 * span]
            case 6 if number := _DIGITS.search(data, at):
                data[number.start() : number.end()] = rng.choice(_LITERALS)
            case 7:  # A long run finds deep recursion and quadratic work.
                piece = rng.choice([bytes(data[at : at + span]), rng.choice(_TOKENS)[:8]])
                data[at:at] = piece * rng.choice([2, 2, 3, 20, 20, 100, 2000, 30_000])
            case _:
                data[at : at + rng.randrange(2)] = rng.choice(_TOKENS)
    return bytes(data[:MAX_BYTES])


def of_value(rng: random.Random, value: Any) -> Any:
    """Returns a copy with one change, at any depth."""
    way = rng.random()
    if isinstance(value, dict) and value and way < 0.97:
        key = rng.choice(list(value))
        if way < 0.75:
            return value | {key: of_value(rng, value[key])}
        others = {name: each for name, each in value.items() if name != key}
        return others if way < 0.87 else others | {_of_text(rng, key): value[key]}
    if isinstance(value, list) and value and way < 0.9:
        at = rng.randrange(len(value))
        items = [of_value(rng, value[at])] if way < 0.7 else [value[at]] * rng.randrange(4)
        return value[:at] + items + value[at + 1 :]
    if isinstance(value, bytes) and way < 0.6:
        return of_bytes(rng, value)
    if isinstance(value, str) and way < 0.6:
        return _of_text(rng, value)
    if isinstance(value, int) and way < 0.6:
        return rng.choice([value + 1, value - 1, value * 2, rng.choice(_NUMBERS)])
    return rng.choice(_ODD_VALUES)


def _of_text(rng: random.Random, text: str) -> str:
    return of_bytes(rng, text.encode()).decode(errors="replace")


def deeply_nested(rng: random.Random, data: bytes) -> bytes:
    """Adds a deeply nested field, which even a decoder that ignores unknown fields must skip."""
    depth = rng.choice([2, 100, 5000])
    if data.startswith(b"{"):
        return b'{"x": ' + b"[" * depth + b"]" * depth + b", " + data[1:]
    if b"\x80" <= data[:1] < b"\x8f":  # The data is a small msgpack map.
        nested = rng.choice([b"\x91", b"\x81\xa1a", b"\xdc\x00\x40"]) * depth
        return bytes([data[0] + 1]) + b"\xa1x" + nested + b"\0" + data[1:]
    return b"x = " + b"{a.a.a.a = " * depth + b"0" + b"}" * depth + b"\n" + data


def reencoded(rng: random.Random, data: bytes) -> bytes:
    """Sometimes converts the data to UTF-16 or gzips it, and may then damage the result."""
    way = rng.random()
    if way > 0.15:
        return data
    data = data.decode(errors="replace").encode("utf-16") if way < 0.05 else _gzipped(data)
    return of_bytes(rng, data) if rng.random() < 0.5 else data


def _gzipped(data: bytes) -> bytes:
    return gzip.compress(data, 1, mtime=0)


def as_msgpack(value: Any) -> bytes:
    """A number that msgpack cannot hold becomes a float."""
    data: bytes = msgpack.packb(value, unicode_errors="surrogatepass", default=lambda _: 1e308)
    return data


def as_json(value: Any) -> bytes:
    return json.dumps(value, default=bytes.hex).encode()


def as_toml(value: Any) -> bytes:
    def pairs(table: dict[str, Any]) -> list[str]:
        return [f"{inline(key)} = {inline(each)}" for key, each in table.items()]

    def inline(value: Any) -> str:
        if isinstance(value, dict):
            return f"{{{', '.join(pairs(value))}}}"
        if isinstance(value, list):
            return f"[{', '.join(map(inline, value))}]"
        if value is None:
            return "1979-05-27"  # TOML has no null, so a date stands in for it.
        if isinstance(value, float):
            return repr(value)
        return json.dumps(value, default=bytes.hex, ensure_ascii=False)

    text = "\n".join(pairs(value)) if isinstance(value, dict) else inline(value)
    return text.encode(errors="surrogatepass")
