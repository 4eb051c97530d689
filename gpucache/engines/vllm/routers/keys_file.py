"""Keeps the option `keys_file` true. It runs on the thread of vLLM's scheduler."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed

from gpucache import ConfigError, EngineBlockContract
from gpucache.engines.vllm.routers.keys import HASH_ALGORITHM, EngineKeys, write_keys


class KeysFile:
    """The file that `EngineKeys.read` takes. Only the scheduler's thread calls it.

    A write that fails raises `ConfigError`, and leaves the old file, whose keys then miss.
    """

    def __init__(
        self, config: Any, path: object, contracts: Sequence[EngineBlockContract], hash_tokens: int
    ) -> None:
        if not (isinstance(path, str) and path):
            raise ConfigError(f"keys_file must be a path, not {path!r:.60}")
        algorithm = config.cache_config.prefix_caching_hash_algo
        if algorithm != HASH_ALGORITHM or getattr(config, "num_hash_lookahead_tokens", 0):
            raise ConfigError(
                f"keys_file needs --prefix-caching-hash-algo {HASH_ALGORITHM}, and no drafter "
                "whose hashes look ahead; route by KV events instead"
            )
        hash_function = get_hash_fn_by_name(algorithm)
        self._first_parent: bytes = hash_function(resolve_none_hash_seed(hash_function))
        self._path = Path(path)
        self._contracts = contracts
        self._hash_tokens = hash_tokens

    def write(self, weights: bytes) -> None:
        keys = EngineKeys(self._contracts, weights, self._first_parent, self._hash_tokens)
        try:
            write_keys(self._path, keys)
        except (OSError, ValueError) as why:
            raise ConfigError(f"cannot write keys_file: {why}") from None
