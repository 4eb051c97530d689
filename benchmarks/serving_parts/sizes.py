"""Every size of a run, from the model and the machine, and which engines fit together. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

from .caches import Cache
from .machine import Machine
from .model import Model

GIB = 1 << 30
FULL_KV_TOKENS = 128 << 10  # the rows are written for this room, and shrink or grow with it
_LEAST_KV_TOKENS = 2 << 10
_LONGEST_REQUEST_TOKENS = 35 << 10
# An engine takes these besides its weights and its KV: activations, graphs, contexts and Python.
_GPU_OVERHEAD_BYTES = 4 * GIB
_HOST_OVERHEAD_BYTES = 5 * GIB


class Refusal(Exception):
    """The run cannot be made as it was asked for. The text says what to change."""


@dataclass(frozen=True, slots=True)
class Sizes:
    """The chats outgrow vLLM's own cache, and fit in `host_bytes` or in it and the GPU tier."""

    kv_tokens: int
    request_tokens: int  # the most in one request, with its output
    weight_bytes: int
    kv_bytes: int  # vLLM's own cache
    host_bytes: int
    gpu_tier_bytes: int

    @classmethod
    def of(cls, model: Model, kv_tokens: int, weight_bytes: int) -> "Sizes":
        kv_bytes = kv_tokens * model.kv_bytes_per_token
        longest = min(_LONGEST_REQUEST_TOKENS, model.context_tokens, kv_tokens * 3 // 4)
        return cls(kv_tokens, longest, weight_bytes, kv_bytes, kv_bytes * 5 // 2, 2 * kv_bytes)

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.kv_tokens / FULL_KV_TOKENS))

    def own_cache_bytes(self, cache: Cache) -> int:
        return self.kv_bytes + (self.gpu_tier_bytes if cache.is_resident else 0)

    def gpu_need_bytes(self, cache: Cache) -> int:
        tier_bytes = self.gpu_tier_bytes if cache.has_gpu_tier else 0
        engine_bytes = self.weight_bytes + self.own_cache_bytes(cache) + _GPU_OVERHEAD_BYTES
        return cache.engines * engine_bytes + tier_bytes

    def host_need_bytes(self, cache: Cache) -> int:
        rooms = cache.engines if cache.has_members else int(cache.connector is not None)
        return rooms * self.host_bytes + cache.engines * _HOST_OVERHEAD_BYTES


def check_machine(caches: Mapping[str, Cache], machine: Machine) -> None:
    if machine.gpu is None and (names := [n for n, cache in caches.items() if cache.needs_gpu]):
        raise Refusal(
            f"nvidia-smi finds no GPU, which these caches need: {', '.join(names)}; with vLLM's "
            "build for CPUs, give --caches none shared tcp tcp-slow resident"
        )


def derive(
    model: Model,
    machine: Machine,
    caches: Mapping[str, Cache],
    kv_tokens: int | None = None,
    weight_bytes: int | None = None,
    most_kv_tokens: int = FULL_KV_TOKENS,
) -> Sizes:
    """The sizes for `kv_tokens`, or else for the most tokens with which all caches fit."""
    if model.gpus > 1:
        raise Refusal("this benchmark runs on one GPU; take the parallel sizes out")
    if not (weight_bytes := weight_bytes or model.weight_bytes):
        raise Refusal(f"cannot tell how large the weights of {model.name} are; give --weights-gib")
    if model.context_tokens < _LEAST_KV_TOKENS:
        raise Refusal(f"the model's context must have at least {_LEAST_KV_TOKENS} tokens")
    if kv_tokens is not None and kv_tokens < _LEAST_KV_TOKENS:
        raise Refusal(f"--kv-tokens must be at least {_LEAST_KV_TOKENS}")
    for tokens in [kv_tokens] if kv_tokens else range(most_kv_tokens, 0, -_LEAST_KV_TOKENS):
        sizes = Sizes.of(model, tokens, weight_bytes)
        shortages = {name: _shortage(sizes, [cache], machine) for name, cache in caches.items()}
        if not any(shortages.values()):
            return sizes
    name, shortage = next((name, text) for name, text in shortages.items() if text)
    cure = "lower --kv-tokens" if kv_tokens else "take a smaller model"
    raise Refusal(f"with room for {tokens} tokens, {name} needs {shortage}; {cure}")


def groups(
    caches: Mapping[str, Cache], sizes: Sizes, machine: Machine, most: int
) -> list[list[str]]:
    """The caches whose engines start together. Each joins the first group that has room for it."""
    found: list[list[str]] = []
    for name, cache in caches.items():
        for group in found:
            together = [*(caches[each] for each in group), cache]
            if len(together) <= most and not _shortage(sizes, together, machine):
                group.append(name)
                break
        else:
            found.append([name])
    return found


def _shortage(sizes: Sizes, together: list[Cache], machine: Machine) -> str | None:
    gpu_bytes = sum(map(sizes.gpu_need_bytes, together))
    host_bytes = sum(map(sizes.host_need_bytes, together))
    if machine.gpu is None:  # what would lie on the GPU lies on the host
        host_bytes += gpu_bytes - sum(each.engines for each in together) * _GPU_OVERHEAD_BYTES
    elif gpu_bytes > machine.gpu.free_bytes:
        return _short_of("GPU", gpu_bytes, machine.gpu.free_bytes)
    if host_bytes > machine.free_host_bytes:
        return _short_of("host", host_bytes, machine.free_host_bytes)
    return None


def _short_of(where: str, need_bytes: int, free_bytes: int) -> str:
    return f"{need_bytes / GIB:.1f} GiB of {where} memory, and {free_bytes / GIB:.1f} GiB are free"
