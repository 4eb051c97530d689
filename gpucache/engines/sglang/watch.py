"""Watches SGLang's scheduler for whatever may change its weights. The scheduler thread runs it.

SGLang tells a storage backend nothing of updates or flushes. So this wraps two callables of the one
scheduler object: its request dispatcher, and its cache's `reset`.
"""

import hashlib
import logging
import secrets
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel, get_serving

from gpucache import ConfigError
from gpucache.engines.sglang.model import check_causal, describe_config, describe_settings
from gpucache.engines.sglang.naming import WeightNames
from gpucache.engines.sglang.ranks import RankNames
from gpucache.engines.sglang.tensors import name_rank, why_hidden

_log = logging.getLogger("gpucache")
_AFTER_DIRECT_WRITES = (io_struct.FlushCacheReqInput, io_struct.UpdateWeightVersionReqInput)
# Every other request to SGLang's weight updater counts as an update, so a new kind is covered too.
_READ_ONLY = (
    io_struct.GetWeightsByNameReqInput,
    io_struct.InitWeightsUpdateGroupReqInput,
    io_struct.DestroyWeightsUpdateGroupReqInput,
)


def watch(scheduler: Any, *, trusts_cache: bool) -> "SchedulerWatch":
    """The scheduler's one watch, which all its backends share, and which outlives a detach."""
    if "_gpucache_watch" not in vars(scheduler):
        scheduler._gpucache_watch = SchedulerWatch(scheduler, trusts_cache=trusts_cache)
    found: SchedulerWatch = scheduler._gpucache_watch
    return found


class SchedulerWatch:
    """Names one rank's weights at the start, and again after each flush, update or resume.

    The scheduler thread calls it, and other threads read `names`. The constructor
    raises for a model that cannot be cached, or a scheduler that lacks what it reads. Once the
    engine runs, a failure to name the weights is logged, and they have no name until the next try.

    `trusts_cache` says that the KV which a running scheduler already holds is of its weights.
    """

    def __init__(self, scheduler: Any, *, trusts_cache: bool) -> None:
        self._scheduler = scheduler
        target = scheduler.tp_worker.model_runner
        check_causal(target.model_config, target.model)
        workers = [x for x in (scheduler.tp_worker, scheduler.draft_worker) if x is not None]
        self._runners = [runner for x in workers for _, runner in x.weight_update_runners()]
        configs = [describe_config(runner.model_config) for runner in self._runners]
        self._description = " ".join([describe_settings(), *configs])
        self.architecture: str = type(target.model).__name__
        self.why_hidden = why_hidden(self._runners)
        if self.why_hidden:
            # Under one revision, only these labels may tell two sets of hidden weights apart.
            serving = get_serving()
            self._description += repr((serving.served_model_name, serving.weight_version))
        self._private_mark = ""
        world = get_parallel().world_group
        store = world.cpu_group.get_group_store()
        self.names = WeightNames(RankNames(store, world.rank_in_group, world.world_size))
        self._forward_count = scheduler.forward_ct
        if self._forward_count and not trusts_cache:
            self.names.note_unnamed()
        self._own_name: str | None = None
        self._name_of_lost: str | None = None
        self._was_released = self._saw_embeddings = False
        self._offloads = get_disagg().disaggregation_decode_enable_offload_kvcache
        if hasattr(scheduler, "_request_dispatcher"):
            # If a full GPU failed this attach on one rank, it would miss rounds that others count.
            self._wrap()
            self.names.publish(self._name_again())
        else:
            self._own_name = self._name()
            self._wrap_when_built()
            self.names.publish(self._own_name)

    def _wrap_when_built(self) -> None:
        """A backend that is named at the launch is made before the dispatcher and the cache."""
        build = self._scheduler.init_request_dispatcher

        def build_and_wrap() -> None:
            build()
            self._wrap()

        self._scheduler.init_request_dispatcher = build_and_wrap

    def _wrap(self) -> None:
        scheduler = self._scheduler
        self._dispatch, self._reset = scheduler._request_dispatcher, scheduler.tree_cache.reset
        owned = tuple(
            kind
            for kind, handler in self._dispatch._mapping.items()
            if getattr(handler, "__self__", None) is scheduler.weight_updater
        )
        if io_struct.UpdateWeightFromDiskReqInput not in owned:
            raise ConfigError("gpucache cannot see this SGLang's weight updates; use SGLang 1.0.1")
        self._watched = (*_AFTER_DIRECT_WRITES, *(x for x in owned if x not in _READ_ONLY))
        # Reading these now makes a field that has gone stop the start, and not a later update.
        _ = scheduler.weight_updater._session, io_struct.FlushCacheReqInput().pp_probe
        self._was_released = self._is_released()
        scheduler._request_dispatcher, scheduler.tree_cache.reset = self._on_request, self._on_reset

    def _on_request(self, request: Any) -> object:
        if not isinstance(request, self._watched):
            if self._offloads:
                self._check_embeddings(request)
            return self._dispatch(request)
        is_flush = isinstance(request, io_struct.FlushCacheReqInput)
        # Only the later stages of a pipeline get its probes, so counting them would part the ranks.
        if is_flush and request.pp_probe:
            return self._dispatch(request)
        if self._forward_count != self._scheduler.forward_ct:
            self._forward_count = self._scheduler.forward_ct
            self.names.note_computed()
        self.names.begin_round()
        if self.why_hidden and not is_flush:
            # The revision named the hidden weights as they were. No other engine gets this name.
            self._private_mark = secrets.token_hex()
        try:
            return self._dispatch(request)
        finally:
            # A failed update may have written some weights, and a refused flush may follow a write.
            self.names.publish(self._name_again())

    def _check_embeddings(self, request: object) -> None:
        """A decode node's offload would save such a request's KV under its token ids alone."""
        if not self._saw_embeddings and any(
            isinstance(each, io_struct.TokenizedGenerateReqInput)
            and (each.input_embeds is not None or each.positional_embed_overrides is not None)
            for each in io_struct.tokenized_requests(request)
        ):
            self._saw_embeddings = True
            self.names.note_unnamed()
            _log.warning("a request gave embeddings, so gpucache saves no more on this decode node")

    def _on_reset(self) -> None:
        self._reset()
        # A decode node's offload has a queue of its own, which a flush neither awaits nor empties.
        offload = self._scheduler.decode_offload_manager
        if not self._saw_embeddings and (offload is None or not offload.ongoing_backup):
            self._forward_count = self._scheduler.forward_ct
            self.names.note_emptied()

    def _name_again(self) -> str | None:
        try:
            was_released, self._was_released = self._was_released, self._is_released()
            if self._is_unreadable():
                return None
            before, self._own_name = self._own_name, self._name()
            if was_released and self._were_discarded(before):
                # The weights were discarded. Engines that go on to write different ones directly
                # must not meet under the name of blank memory.
                self._name_of_lost = self._own_name
        except Exception:  # noqa: BLE001  (No failure here, such as a full GPU, may end the engine.)
            _log.exception("gpucache could not name SGLang's weights, and misses until a flush")
            return None
        return None if self._own_name == self._name_of_lost else self._own_name

    def _is_unreadable(self) -> bool:
        """Reading released memory is fatal, and an update in many parts is named at its end."""
        return self._is_released() or self._scheduler.weight_updater._session is not None

    def _were_discarded(self, name_before: str | None) -> bool:
        if not self._scheduler.weight_updater.memory_saver_adapter.enabled:
            return False
        if name_before is None:
            return not get_exec().features.enable_weights_cpu_backup
        return self._own_name != name_before

    def _is_released(self) -> bool:
        return GPU_MEMORY_TYPE_WEIGHTS in self._scheduler.weight_updater.offload_tags

    def _name(self) -> str:
        text = f"{name_rank(self._runners)} {self._description} {self._private_mark}"
        return hashlib.sha256(text.encode()).hexdigest()[:32]
