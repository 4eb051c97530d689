"""Running a command as its user does."""

import json
import subprocess
import sys

import gpucache

CONTRACT_FIELDS = {
    "model": "org/model",
    "revision": "one",
    "dtype": "float16",
    "layers": 2,
    "kv_heads": 2,
    "head_dim": 16,
    "block_tokens": 16,
}


def contract(**changes):
    return gpucache.EngineBlockContract(**CONTRACT_FIELDS | changes)


def words_for(*words, server=None):
    where = ["--address", server.address, "--credentials", server.credentials] if server else []
    return [sys.executable, "-m", "gpucache.cli.main", *map(str, [*words, *where])]


def command(*words, server=None):
    return subprocess.run(words_for(*words, server=server), capture_output=True, text=True)


def output(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def report(result):
    return json.loads(output(result))


def complaint(result):
    """The one line with which a command failed."""
    assert result.returncode in (1, 2)
    [line] = result.stderr.splitlines()
    assert line.startswith("gpucache")
    return line
