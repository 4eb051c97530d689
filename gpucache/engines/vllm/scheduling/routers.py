"""Gives the package `routers` what it needs. It runs on the thread of vLLM's scheduler."""

import logging
from typing import Any

from gpucache import Client, ConfigError, InvalidArgument
from gpucache.engines.vllm.routers.blocks import BlockShape
from gpucache.engines.vllm.routers.events import KvEvents
from gpucache.engines.vllm.routers.keys_file import KeysFile
from gpucache.engines.vllm.scheduling.engine_core import EngineCore, intercept
from gpucache.engines.vllm.scheduling.groups import FullGroup
from gpucache.engines.vllm.scheduling.request_state import Requests

_log = logging.getLogger("gpucache")


class Routers:
    """The keys' file and the KV events, each only if it was asked for. No step calls it.

    The scheduler's thread calls it, `start` once the weights have first been named. Only that call
    raises. Events that cannot be sent give a warning, since vLLM's own still are.
    """

    def __init__(self, config: Any, requests: Requests) -> None:
        self._config = config
        self._requests = requests
        self._keys_file: KeysFile | None = None
        self._events: KvEvents | None = None

    def start(self, client: Client, core: EngineCore | None) -> None:
        groups, config = self._requests.groups, self._config
        # Only full attention stores every block of a chain, so it stands for all the groups.
        self._group = group = next((e for e in groups if isinstance(e, FullGroup)), groups[0])
        options = config.kv_transfer_config.kv_connector_extra_config
        if "keys_file" in options:
            path = options["keys_file"]
            self._keys_file = KeysFile(config, path, group.contracts, group.hash_tokens)
            if self._requests.weights is not None:
                self._keys_file.write(self._requests.weights)
        wants_events = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        if wants_events and config.kv_transfer_config.is_kv_consumer:
            try:
                self._start_events(client, core)
            except InvalidArgument as why:
                _log.warning("gpucache: sends no KV events: %s", why)

    def set_weights(self, name: bytes | None) -> None:
        if self._keys_file and name is not None:
            try:
                self._keys_file.write(name)
            except ConfigError as why:
                _log.warning("gpucache: %s", why)
        if self._events:
            self._events.weights = name

    def on_finished(self, request: Any) -> None:
        requests, state = self._requests, self._requests.states.get(request.request_id)
        if self._events and state and state.controls.may_save and requests.is_cacheable(request):
            tokens = requests.whole_block_tokens(state, request.num_computed_tokens)
            self._events.on_finished(request, requests.keys(state, tokens)[self._group.index])

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _start_events(self, client: Client, core: EngineCore | None) -> None:
        if core is None:
            raise InvalidArgument("found no vLLM engine core, which has the publisher")
        group, publisher = self._group, core.event_publisher
        shape = BlockShape(group.index, group.block_tokens, group.hash_tokens)
        self._events = KvEvents(client, group.contracts, shape, publisher.publish)
        self._events.weights = self._requests.weights
        intercept(publisher, "publish", self._events.on_publish)
