"""Today's tree keeps all that each release's `interface.txt` holds, and may add to it."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.released.describe.record import broken_promises, from_text, to_text

HERE = Path(__file__).parent
RECORDS = {path.parent.name: path.read_text() for path in HERE.glob("*/interface.txt")}


def test_the_released_interface_is_kept():
    command = [sys.executable, HERE / "describe", HERE.parents[1]]
    today = from_text(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)
    broken = [
        f"{release} [{section}] {promise}"
        for release, text in RECORDS.items()
        for section, names in from_text(text).items()
        for promise in broken_promises(names, today[section])
    ]
    assert not broken, "\n".join(broken)


def test_the_sample_configs_try_every_released_key():
    keys = from_text(RECORDS["a5c6612"])["config"]
    assert [key for key, traits in keys.items() if "accepts" not in " ".join(traits)] == []


def test_a_record_loses_nothing_in_its_text():
    flags = {f"run --flag-{number}": ["one value", "default a, b"] for number in range(30)}
    json = {"a": ["object"], "a.b": [], "a.c": [], "a.c.d": ["null"], "a.e[].f": [], "g h": []}
    record = {"commands": {"run": [], **flags}, "json": json}
    assert from_text(to_text(record)) == record


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"f b": None}, "f b is gone"),
        ({"f": None, "f a": None, "f b": None}, "f is gone"),
        ({"f b": ["default 2"]}, "f b has lost 'default 1', and has 'default 2'"),
        ({"f b": ["default 1", "required"]}, "f b has become required"),
        ({"f c": ["required"]}, "f c has become required"),
        ({"f c": ["default 3"]}, None),
        ({"g": [], "g a": ["required"]}, None),
        ({"f a": ["position 0", "default 0"]}, None),
    ],
)
def test_a_change_is_a_finding_unless_it_only_adds(changes, finding):
    released = {"f": [], "f a": ["position 0", "required"], "f b": ["default 1"]}
    today = {name: traits for name, traits in (released | changes).items() if traits is not None}
    assert list(broken_promises(released, today)) == ([finding] if finding else [])
