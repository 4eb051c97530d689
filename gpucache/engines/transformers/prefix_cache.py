"""Wraps a model's `generate` so that its KV is kept in gpucache. The caller's thread runs it."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer

from gpucache import KEY_BYTES, Client, Error, InvalidArgument, PagedKV
from gpucache.engines.transformers import model as inspection

_log = logging.getLogger("gpucache")

# These arguments are known to leave the KV a function of the tokens alone.
_KNOWN_ARGUMENTS = {
    "assistant_model",
    "assistant_tokenizer",
    "attention_mask",
    "generation_config",
    "logits_processor",
    "logits_to_keep",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
    "tokenizer",
    *vars(GenerationConfig()),
}
# With any of these settings, `generate` does more than continue from one sequence's KV.
_UNCACHED_SETTINGS = (
    "assistant_early_exit",
    "assistant_model",
    "dola_layers",
    "output_attentions",
    "output_hidden_states",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)


class PrefixCache:
    """Generates from the longest stored prefix of a prompt, and stores what it computes.

    `revision` names the weights; it is needed unless their hub commit is known. A model whose KV
    cannot be restored is refused here. `restored_tokens` counts the tokens not computed again.
    Like the model's own `generate`, it is for one thread at a time. After trouble with the server
    it computes what it could not restore, and the next call tries the server again.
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
        inspection.check_model(model)
        self._model = model
        self._cache_keyword = inspection.cache_keyword(model)
        self._shape = inspection.probe(model)
        self._stamp = inspection.weights_stamp(self._model)
        self._logged: set[str] = set()
        self.contract = inspection.contract_of(
            model, self._shape, revision, block_tokens, namespace
        )
        self.restored_tokens = 0
        self._blocks = client.cache(self.contract)
        # Bad credentials and a lack of room for staging must raise here, or they are only misses.
        if self._shape.device.type == "cuda":
            client.prepare_gpu(self._shape.device.index)
        self._blocks.lookup([bytes(KEY_BYTES)])

    def generate(
        self,
        input_ids: torch.Tensor | None = None,
        *,
        salt: bytes | str = b"",
        adapter: str | None = None,
        **arguments: Any,
    ) -> Any:
        """Takes and returns what the model's `generate` does.

        Only calls with an equal `salt` share blocks. `adapter` names the weights of the active
        PEFT adapter. Batches, padding and beams run as usual, with nothing restored or stored.
        Trouble with the server costs only recomputation.
        """
        kv = self._take_cache(arguments)
        self._check_call(input_ids, arguments)
        assert input_ids is not None
        adapter = self._adapter_identity(adapter)
        if reason := self._why_uncached(input_ids, arguments):
            self._log_once(reason, f"generating without the cache because of {reason}")
            given = {} if kv is None else {self._cache_keyword: kv}
            return self._model.generate(input_ids=input_ids, **given, **arguments)

        if kv is None:
            kv = DynamicCache(config=self._model.config)
        # The last token is always computed: its logits are not in the cache.
        keys = self.contract.keys(input_ids[0, :-1], salt, adapter=adapter)
        with self._missing_on_error():
            self._restore(keys, kv)

        if arguments.get("attention_mask") is None:
            arguments["attention_mask"] = torch.ones_like(input_ids)
        if self._setting("cache_implementation", arguments):
            # The setting is "dynamic" here, and `generate` refuses it together with a cache object.
            arguments["cache_implementation"] = None
        output = self._model.generate(input_ids=input_ids, **{self._cache_keyword: kv}, **arguments)

        tokens = getattr(output, "sequences", output)[0, : kv.get_seq_length()]
        with self._missing_on_error():
            self._save(self.contract.keys(tokens, salt, adapter=adapter), kv)
        return output

    def _restore(self, keys: list[bytes], kv: Any) -> None:
        if not (stored := self._blocks.lookup(keys)):
            return
        shape, block_tokens = self._shape, self.contract.block_tokens
        layers = [
            [
                torch.empty(
                    (1, heads, stored * block_tokens, width), dtype=shape.dtype, device=shape.device
                )
                for heads, width in layer
            ]
            for layer in shape.heads_and_widths
        ]
        with self._as_pages(layers, stored) as pages:
            tokens = block_tokens * pages.load(keys[:stored], range(stored)).result()
        if not tokens:
            return
        for index, (k, v) in enumerate(layers):
            # An empty update sets the layer up. An update with the tokens would copy them.
            kv.update(k[:, :, :0], v[:, :, :0], index)
            kv.layers[index].keys, kv.layers[index].values = k[:, :, :tokens], v[:, :, :tokens]
        self.restored_tokens += tokens

    def _save(self, keys: list[bytes], kv: Any) -> None:
        if keys:
            layers = [(layer.keys, layer.values) for layer in kv.layers]
            with self._as_pages(layers, len(keys)) as pages:
                pages.save(keys, range(len(keys))).result()

    def _as_pages(self, layers: Sequence[Sequence[torch.Tensor]], blocks: int) -> PagedKV:
        """Registers each [1, heads, tokens, width] as a view [heads, blocks, tokens, width]."""
        tokens = blocks * self.contract.block_tokens
        views = [
            [each[0, :, :tokens].view(each.shape[1], blocks, -1, each.shape[3]) for each in layer]
            for layer in layers
        ]
        return self._blocks.register(views, page_axis=1)

    def _take_cache(self, arguments: dict[str, Any]) -> Any:
        """The caller's own cache object, if there is one, under either of its names."""
        given = [arguments.pop(name, None) for name in ("cache", "past_key_values")]
        kv = next((each for each in given if each is not None), None)
        kind = self._setting("cache_implementation", arguments)
        if kind not in (None, "dynamic"):
            refused = f"cache_implementation={kind!r}"
        elif kv is None:
            return None
        elif type(kv) is not DynamicCache:
            refused = f"a {type(kv).__name__}"
        elif kv.offloading or any(type(layer) is not DynamicLayer for layer in kv.layers):
            refused = "a DynamicCache that offloads or slides"
        elif kv.get_seq_length():
            refused = "a cache that already holds KV"
        else:
            return kv
        raise InvalidArgument(f"cannot restore into {refused}; pass an empty DynamicCache, or none")

    def _check_call(self, input_ids: object, arguments: dict[str, Any]) -> None:
        given = {name for name, value in arguments.items() if value is not None}
        if unknown := sorted(given - _KNOWN_ARGUMENTS):
            raise InvalidArgument(
                f"{', '.join(unknown)} may change the KV, but blocks are named by tokens alone; "
                "use the model's own generate"
            )
        if not (isinstance(input_ids, torch.Tensor) and input_ids.ndim == 2 and input_ids.numel()):
            raise InvalidArgument("input_ids must be a tensor of the shape [batch, tokens]")
        if self._model.training:
            raise InvalidArgument("the model is in training mode; call model.eval()")
        if inspection.weights_stamp(self._model) != self._stamp:
            raise InvalidArgument(
                "the model's weights changed or moved; make a new PrefixCache with their revision"
            )

    def _adapter_identity(self, named: str | None) -> str | None:
        active = inspection.active_adapters(self._model)
        if active and not (named and isinstance(named, str)):
            raise InvalidArgument(
                f"the PEFT adapter {active[0]!r} is active; pass adapter= with its name and version"
            )
        if named and not active:
            raise InvalidArgument(f"adapter={named!r:.60} was given, but no PEFT adapter is active")
        return json.dumps([named, active]) if active else None

    def _why_uncached(self, input_ids: torch.Tensor, arguments: dict[str, Any]) -> str | None:
        if len(input_ids) > 1:
            return "a batch of prompts"
        for name in ("num_beams", "num_return_sequences"):
            if (self._setting(name, arguments) or 1) > 1:
                return name
        for name in _UNCACHED_SETTINGS:
            if self._setting(name, arguments):
                return name
        if self._setting("use_cache", arguments) is False:
            return "use_cache=False"
        if torch.is_autocast_enabled(self._shape.device.type):
            return "autocast"
        return "padding" if self._is_padded(input_ids, arguments) else None

    def _is_padded(self, input_ids: torch.Tensor, arguments: dict[str, Any]) -> bool:
        if (mask := arguments.get("attention_mask")) is not None:
            return mask.shape != input_ids.shape or not bool((mask == 1).all())
        # Given no mask, `generate` masks the pad token, unless that also ends a sequence.
        pad, ends = (self._setting(name, arguments) for name in ("pad_token_id", "eos_token_id"))
        if pad is None or (ends is not None and int(pad) in torch.as_tensor(ends)):
            return False
        return int(pad) in input_ids

    def _setting(self, name: str, arguments: dict[str, Any]) -> Any:
        if name in arguments:
            return arguments[name]
        configs = (arguments.get("generation_config"), self._model.generation_config)
        values = (getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), None)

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
