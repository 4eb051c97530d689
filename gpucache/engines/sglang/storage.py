"""Implements SGLang's interface for a HiCache storage backend.

SGLang's scheduler thread makes the backend and registers the pools. Its prefetch and backup threads
make the lookups, loads and saves.
"""

import difflib
import inspect
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolTransferResult

from gpucache import (
    KEY_BYTES,
    ConfigError,
    EngineBlockContract,
    Error,
    InvalidArgument,
    connect,
)
from gpucache.engines.sglang.contract import contract_for, with_weights
from gpucache.engines.sglang.identity import Use, find_identity
from gpucache.engines.sglang.pool import EarlierHashes, StoredPool
from gpucache.engines.sglang.rates import Rates
from gpucache.engines.start_line import log_start

_log = logging.getLogger("gpucache")
_T = TypeVar("_T")
_KV = "kv"
_MIN_PAGE_TOKENS = 16
_CONNECT_OPTIONS = tuple(inspect.signature(connect).parameters)
_MOVES = {  # by the use, and by whether the pool holds windows
    ("load", False): StoredPool.load_after_head,
    ("save", False): StoredPool.save_after_head,
    ("load", True): StoredPool.load,
    ("save", True): StoredPool.save,
}


class GpucacheStorage(HiCacheStorage):  # type: ignore[misc]
    """The class that SGLang's extra config names. It holds the client and the registered pools.

    SGLang's prefetch and backup threads call it at once. A `gpucache.Error` is raised while SGLang
    starts, and after that it is logged, counted and reported as a miss. Each call uses the blocks
    of the weights that the engine has at that moment. After `clear`, every call misses until SGLang
    attaches a new backend.
    """

    # Under MLA, SGLang lets one rank write. This flag makes every rank write its own draft pool.
    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _factory_arguments: object = None) -> None:
        options = storage_config.extra_config or {}
        _check_options(options)
        self._config = storage_config
        self._identity = find_identity(options.get("revision"))
        self._registered: dict[str, tuple[EngineBlockContract, Any]] = {}
        self._pools: dict[str, tuple[str, StoredPool]] = {}  # each with the name of its weights
        self._stopped = False
        self._error_counts: Counter[str] = Counter()
        self._rates = Rates()
        self._lock = threading.Lock()
        self._client = connect(
            **{name: options[name] for name in _CONNECT_OPTIONS if name in options}
        )

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, _KV)
        log_start(self._client, [self._registered[_KV][0]])
        if mem_pool_host.page_size < _MIN_PAGE_TOKENS:
            _log.warning(
                "SGLang's pages hold %d token(s), and each is a block of its own in gpucache, "
                "which is slow; start SGLang with --page-size 64",
                mem_pool_host.page_size,
            )

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        name = str(host_pool_name)
        contract = contract_for(self._config, name, host_pool, self._identity.model)
        # A denied namespace must stop the start, since later it is only a miss.
        self._client.cache(contract).lookup([bytes(KEY_BYTES)])
        with self._lock:
            self._registered[name] = contract, host_pool
            self._pools.pop(name, None)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        return _leading(self._contains(_KV, keys, extra_info))

    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        """Lists every prefix that all the pools can restore, since the ranks must agree on one."""
        kv_pages = self.batch_exists(keys, extra_info)
        hits, restorable = {_KV: kv_pages}, set(range(1, kv_pages + 1))
        for transfer in pool_transfers or ():
            present = self._contains(transfer.name, keys[:kv_pages], extra_info)
            lengths = _restorable(transfer, present)
            hits[transfer.name] = max(lengths, default=0)
            restorable.intersection_update(lengths)
        return PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move("load", _KV, keys, host_indices, extra_info)

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move("save", _KV, keys, host_indices, extra_info)

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_each("load", transfers, extra_info)

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_each("save", transfers, extra_info)

    def get_stats(self) -> Any:
        return self._rates.take()

    def clear(self) -> None:
        """Stops using the stored blocks. They are not deleted, because other engines share them."""
        self._stopped = True
        _log.warning(
            "SGLang cleared its storage, so gpucache neither loads nor saves for it; attach the "
            "backend again"
        )

    def close(self) -> None:
        self._client.close()
        if self._error_counts:
            _log.warning("mistakes that SGLang saw as misses: %s", dict(self._error_counts))

    def _copying_interface(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError('with "interface_v1": 1, SGLang uses only the zero-copy calls')

    get = set = batch_get = batch_set = _copying_interface

    def _contains(self, name: str, keys: Sequence[str], extra_info: Any) -> list[bool]:
        before, miss = _before(extra_info), [False] * len(keys)
        return self._or_miss("lookup", name, lambda pool: pool.contains(keys, before), miss)

    def _move_each(self, use: Use, transfers: Any, extra_info: Any) -> dict[str, list[bool]]:
        moved: dict[str, list[bool]] = {}
        for each in transfers:  # One pool may appear in several transfers.
            is_window = each.hit_policy == PoolHitPolicy.TRAILING_PAGES
            keys, indices = each.keys or (), each.host_indices
            flags = self._move(use, each.name, keys, indices, extra_info, is_window=is_window)
            moved.setdefault(each.name, []).extend(flags)
        return moved

    def _move(
        self,
        use: Use,
        name: str,
        keys: Sequence[str],
        host_indices: Any,
        extra_info: Any,
        *,
        is_window: bool = False,
    ) -> list[bool]:
        before, indices = _before(extra_info), () if host_indices is None else host_indices
        move, began_at = _MOVES[use, is_window], time.perf_counter()
        count = self._or_miss(use, name, lambda pool: move(pool, keys, before, indices), 0)
        if count:
            size_bytes = count * self._registered[name][0].block_bytes
            self._rates.add(use, count, size_bytes, time.perf_counter() - began_at)
        if is_window and count:
            # A window or a state needs none of the earlier ones, but all the KV up to its end.
            self._or_miss("lookup", _KV, lambda pool: pool.refresh([*(before or ()), *keys]), None)
        return [place < count for place in range(len(keys))]

    def _or_miss(self, use: Use, name: str, call: Callable[[StoredPool], _T], miss: _T) -> _T:
        if self._stopped or not (weights := self._identity.weights(use)):
            return miss
        try:
            result = call(self._pool(name, weights))
        except Error as error:
            kind = type(error).__name__
            with self._lock:
                self._error_counts[kind] += 1
                if self._error_counts[kind] == 1:
                    _log.error("%s (SGLang sees a miss; each %s is counted)", error, kind)
            return miss
        # The weights may have changed during the call, and then what it loaded is of the old ones.
        return result if self._identity.weights("lookup") == weights else miss

    def _pool(self, name: str, weights: str) -> StoredPool:
        with self._lock:
            if name not in self._registered:
                raise InvalidArgument(f"SGLang never registered its {str(name)!r} pool")
            if name not in self._pools or self._pools[name][0] != weights:
                unnamed, host_pool = self._registered[name]
                cache = self._client.cache(with_weights(unnamed, weights))
                self._pools[name] = weights, StoredPool(cache, host_pool)
            return self._pools[name][1]


def _check_options(options: Mapping[str, Any]) -> None:
    ours = ["revision", "namespace", *_CONNECT_OPTIONS]
    # SGLang keeps its own settings here too, so only likely misspellings of ours are refused.
    for name in options:
        if name not in ours and (meant := difflib.get_close_matches(name.lower(), ours, 1, 0.8)):
            raise ConfigError(f"the extra config has {name!r}; did you mean {meant[0]!r}?")
    if not options.get("interface_v1"):
        raise ConfigError('add "interface_v1": 1 to --hicache-storage-backend-extra-config')


def _before(extra_info: Any) -> EarlierHashes:
    return None if extra_info is None else extra_info.prefix_keys


def _leading(present: Sequence[bool]) -> int:
    return sum(itertools.takewhile(bool, present))


def _restorable(transfer: Any, present: Sequence[bool]) -> Sequence[int]:
    """The lengths of prefix for which a pool has the pages that it needs."""
    if transfer.hit_policy != PoolHitPolicy.TRAILING_PAGES:
        return range(1, _leading(present) + 1)
    window = len(transfer.keys or ()) or 1
    runs = itertools.accumulate(present, lambda run, found: run + 1 if found else 0, initial=0)
    return [length for length, run in enumerate(runs) if length and run >= min(window, length)]
