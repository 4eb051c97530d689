"""A program with an engine's `keys_file` finds its blocks from a prompt's tokens."""

import asyncio
import re
from pathlib import Path

import numpy as np
import pytest
from toy_configs import BLOCK
from toy_engine import prompt

from gpucache import ConfigError, InvalidArgument
from gpucache.engines.vllm import EngineKeys

MANUAL = (Path(__file__).parents[4] / "docs/vllm.md").read_text()
PROMPT = prompt(8 * BLOCK + 5)


def stored_tokens(server, *arguments):
    exec(re.search(r"```python\n(.*?EngineKeys.*?)```", MANUAL, re.DOTALL)[1], names := {})
    with server.connect(timeout=60) as client:
        return asyncio.run(names["stored_tokens"](client, *arguments))


@pytest.mark.parametrize(
    "layers",
    [("full",), pytest.param(("narrow window", "full"), marks=pytest.mark.release)],
    ids="+".join,
)
def test_the_manuals_program_finds_what_the_engine_saved(start, server, tmp_path, layers):
    path = tmp_path / "keys.json"
    engine = start(layers, tp=2, options={"keys_file": str(path)})
    engine.generate(PROMPT)
    engine.generate(PROMPT[: 4 * BLOCK], cache_salt="Zo\u00eb")
    assert len(EngineKeys.read(path).contracts) == 2
    assert stored_tokens(server, path, np.array(PROMPT)) == 8 * BLOCK
    assert stored_tokens(server, path, PROMPT[: 2 * BLOCK] + prompt(99, 1)) == 2 * BLOCK
    assert stored_tokens(server, path, PROMPT, "Zo\u00eb") == 4 * BLOCK
    assert stored_tokens(server, path, PROMPT, "another") == 0
    engine.write_weights(1)
    assert engine.scheduler.reset_prefix_cache()
    engine.generate(PROMPT[: 2 * BLOCK])
    assert stored_tokens(server, path, PROMPT) == 2 * BLOCK
    with pytest.raises(InvalidArgument, match="token_ids"):
        EngineKeys.read(path).keys("text")


@pytest.mark.release
def test_a_file_that_cannot_be_right_stops_the_start(start, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="cannot write keys_file"):
        start(options={"keys_file": str(tmp_path / "file/keys.json")})
    with pytest.raises(ConfigError, match="keys_file needs"):
        changes = {"cache_config.prefix_caching_hash_algo": "sha256_cbor"}
        start(options={"keys_file": str(tmp_path / "keys.json")}, changes=changes)


@pytest.mark.release
def test_a_file_that_cannot_be_rewritten_leaves_the_engine_serving(start, tmp_path, caplog):
    engine = start(options={"keys_file": str(path := tmp_path / "keys.json")})
    path.unlink()
    path.mkdir()
    engine.write_weights(1)
    assert engine.scheduler.reset_prefix_cache()
    engine.generate(PROMPT)
    assert "cannot write keys_file" in caplog.text


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "contracts": [{}]}'])
def test_another_file_is_refused_by_name(tmp_path, text):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(ConfigError, match=r"other\.json"):
        EngineKeys.read(path)
