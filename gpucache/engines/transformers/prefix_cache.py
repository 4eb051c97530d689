"""Wraps a model's `generate` so that its KV is kept in gpucache. The caller's thread runs it."""

import contextlib
import json
import logging
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache, LogitsProcessorList

from gpucache import KEY_BYTES, Client, Error, InvalidArgument
from gpucache.engines.transformers import arguments as calls
from gpucache.engines.transformers import model as models
from gpucache.engines.transformers.blocks import Contracts, Found, StoredCache, contracts_of
from gpucache.engines.transformers.checkpoints import Recorder, is_worth_resuming
from gpucache.engines.transformers.identity import (
    config_name,
    config_stamp,
    departures_from_config,
    digest_of,
)
from gpucache.engines.transformers.probe import probe
from gpucache.engines.transformers.released import has_hub_weights, released_contract
from gpucache.engines.transformers.weights import Weights

_log = logging.getLogger("gpucache")


class PrefixCache:
    """Generates from the longest stored prefix of a prompt, and stores what it computes.

    Models with equal weights and settings share blocks, unless they are given different revisions.
    A model whose KV cannot be restored is refused here. `restored_tokens` counts the tokens not
    computed again, and `contract` is that of the weights as they were last named.

    Like the model's own `generate`, it is for one thread at a time. After trouble with the server
    it computes what it could not restore, and the next call tries the server again. If naming the
    weights fails, the next call names them again before it touches a block.
    """

    def __init__(
        self,
        client: Client,
        model: Any,
        *,
        revision: str | None = None,
        block_tokens: int = 16,
        namespace: str = "default",
    ) -> None:
        self._client = client
        self._model = model
        self._revision = revision
        self._block_tokens = block_tokens
        self._namespace = namespace
        self._logged: set[str] = set()
        self.restored_tokens = 0
        self.name_weights()
        # Bad credentials and a lack of room for staging must raise here, or they are only misses.
        if self._layout.device.type == "cuda":
            client.prepare_gpu(self._layout.device.index)
        client.cache(self.contract).lookup([bytes(KEY_BYTES)])

    def name_weights(self) -> None:
        """Checks the model and reads all its weights again.

        `generate` does so by itself when it notices a change. Call this after a write that torch
        does not count and that leaves most of a tensor as it was, such as `weight.data[7] = row`.
        """
        self._stamp: object = None
        self._adapter: tuple[object, str] = (None, "")
        model = self._model
        models.check_model(model)
        self._cache_keyword = models.cache_keyword(model)
        self._layout = layout = probe(model, self._block_tokens)
        weights = Weights(model)
        stamp, name = self._stamp_of(weights), weights.name()
        extra = {"engine": "transformers", "weights": name, "config": config_name(model)}
        if departures := departures_from_config(model):
            extra["layers"] = digest_of(departures)
        contracts = contracts_of(
            layout,
            self._block_tokens,
            model=model.config.model_type or type(model).__name__,
            revision=name if self._revision is None else self._revision,
            dtype=str(layout.dtype),
            namespace=self._namespace,
            extra=extra,
        )
        self._stored = StoredCache(self._client, layout, contracts)
        self.contract = self._stored.contract
        self._released, self._has_hub_weights = None, False
        if not departures and (
            old := released_contract(model, layout, self.contract, self._revision)
        ):
            self._released = StoredCache(self._client, layout, Contracts(old, {}, None))
        self._stamp = stamp

    def generate(
        self,
        input_ids: torch.Tensor | None = None,
        *,
        salt: bytes | str = b"",
        adapter: str | None = None,
        **arguments: Any,
    ) -> Any:
        """Takes and returns what the model's `generate` does.

        Only calls with an equal `salt` share blocks, and likewise an equal `adapter`, which is an
        optional label for the active PEFT adapter. Media, batches, padding and beams run as usual,
        with nothing restored or stored. Trouble with the server costs only recomputation.
        """
        model, size = self._model, self.contract.block_tokens
        if calls.has_media(model, arguments):
            return self._generate_uncached("inputs other than text", input_ids, None, arguments)
        kv = calls.take_cache(model, arguments)
        calls.check_call(model, input_ids, arguments)
        assert input_ids is not None
        weights = Weights(model)
        if adapter and not weights.adapters:
            raise InvalidArgument(
                f"adapter={adapter!r:.60} was given, but no PEFT adapter is active"
            )
        if reason := weights.why_uncached or calls.why_uncached(model, input_ids, arguments):
            return self._generate_uncached(reason, input_ids, kv, arguments)
        if self._stamp_of(weights) != self._stamp:
            self.name_weights()
        stamp, adapter_stamp = self._stamp, weights.adapter_stamp()
        adapter = self._name_adapter(weights, adapter_stamp, adapter)

        kv = DynamicCache(config=model.config) if kv is None else kv
        if not kv.layers:  # A cache that was made without a config has no layers yet.
            vars(kv).update(vars(DynamicCache(config=model.config)))
        # The last token is always computed: its logits are not in the cache.
        keys = self.contract.keys(input_ids[0, :-1], salt, adapter=adapter)
        shared = restored = 0
        with self._missing_on_error():
            found = self._stored.find(keys)
            shared = found.shared
            if self._released and not adapter and found.resumable < len(keys):
                restored = self._restore_released(self._released, input_ids, salt, found, kv)
            if not restored and is_worth_resuming(self._layout, input_ids, found.resumable * size):
                restored = self._stored.load(keys, found, kv)
        self.restored_tokens += restored * size

        recorder = Recorder(model, self._layout, self._stored, kv, input_ids)
        if self._layout.needs_checkpoints:
            recorder.prefill(restored, stops=(shared, len(keys)))
            processors = [*(arguments.get("logits_processor") or ()), recorder]
            arguments["logits_processor"] = LogitsProcessorList(processors)
        output = self._generate_from(kv, input_ids, arguments)
        weights = Weights(model)
        if self._stamp_of(weights) != stamp or weights.adapter_stamp() != adapter_stamp:
            self._log_once("written", "the model changed during a call, so it saves nothing")
            return output
        # The last token has not been through the model. Phi-3 may drop a cache even earlier.
        tokens = getattr(output, "sequences", output)[0, :-1][: self._layout.tokens_in(kv)]
        with self._missing_on_error():
            keys = self.contract.keys(tokens, salt, adapter=adapter)
            self._stored.save(keys, kv, recorder.checkpoints(len(keys)))
        return output

    def _stamp_of(self, weights: Weights) -> object:
        return weights.stamp(), config_stamp(self._model.config)

    def _name_adapter(self, weights: Weights, stamp: object, label: str | None) -> str | None:
        if not weights.adapters:
            return None
        if not isinstance(label, str | None):
            raise InvalidArgument(f"adapter must be text, not {type(label).__name__}")
        if stamp != self._adapter[0]:
            self._adapter = (stamp, weights.adapter_name())
        return json.dumps([self._adapter[1], label or None])

    def _restore_released(
        self,
        released: StoredCache,
        input_ids: torch.Tensor,
        salt: bytes | str,
        todays: Found,
        kv: Any,
    ) -> int:
        """Restores the released adapter's blocks, if it stored more of the prompt than this one."""
        keys = released.contract.keys(input_ids[0, :-1], salt)
        if (found := released.find(keys)).resumable <= todays.resumable:
            return 0
        # Reading the model's files takes a while, so it waits until there are blocks to gain.
        if not (self._has_hub_weights or has_hub_weights(self._model, self._revision)):
            self._released = None
            return 0
        self._has_hub_weights = True
        return released.load(keys, found, kv)

    def _generate_from(self, kv: Any, input_ids: torch.Tensor, arguments: dict[str, Any]) -> Any:
        model = self._model
        if models.is_multimodal(model):
            arguments |= models.positions(model, input_ids)
        if arguments.get("attention_mask") is None:
            arguments["attention_mask"] = torch.ones_like(input_ids)
        if calls.setting(model, "cache_implementation", arguments):
            # The setting means a dynamic cache here, and `generate` refuses it beside an object.
            arguments["cache_implementation"] = None
        return model.generate(input_ids=input_ids, **{self._cache_keyword: kv}, **arguments)

    def _generate_uncached(
        self, reason: str, input_ids: torch.Tensor | None, kv: Any, arguments: dict[str, Any]
    ) -> Any:
        self._log_once(reason, f"generating without the cache because of {reason}")
        given = {"input_ids": input_ids, self._cache_keyword: kv}
        return self._model.generate(
            **{k: v for k, v in given.items() if v is not None}, **arguments
        )

    @contextlib.contextmanager
    def _missing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._log_once(type(error).__name__, f"{error}; generating without the cache")

    def _log_once(self, topic: str, text: str) -> None:
        if topic not in self._logged:
            self._logged.add(topic)
            _log.warning("gpucache: %s", text)
