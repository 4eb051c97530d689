"""What an engine sees: its matmuls during a transfer, and its time to first token."""

import contextlib
import math
import secrets
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import DynamicCache

import gpucache
from gpucache.cuda.device import open_device
from gpucache.engines.transformers import PrefixCache
from gpucache.measuring import models
from gpucache.measuring.pages import EnginePages, GpuMemory, Start
from gpucache.measuring.rows import OURS, Row, expect_count, in_turns, seconds
from gpucache.measuring.workload import TIMEOUT_S, await_memory, await_promotion
from gpucache.testing import EmbeddedServer
from groups import GIB, MIB, Jobs, Scale

BLOCK_TOKENS = NEW_TOKENS = 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def jobs(scale: Scale) -> Jobs:
    room = scale.workload(4 * GIB, 2 * MIB, 1).room_bytes
    with contextlib.ExitStack() as stack, torch.inference_mode():
        servers = [stack.enter_context(EmbeddedServer(room, gpu)) for gpu in (0, room)]
        host, gpu = (stack.enter_context(each.connect(timeout=TIMEOUT_S)) for each in servers)
        host.prepare_gpu()
        gpu.prepare_gpu()
        engine = Engine(scale)
        for server in servers:
            await_memory(server)
        yield partial(first_token, scale, engine, host, gpu, servers[1])
        yield partial(matmuls, scale, host)
        yield partial(through_the_adapter, scale, engine, host)


def wait_for_torch() -> None:
    if DEVICE == "cuda":
        torch.cuda.current_stream().synchronize()


def matmuls(scale: Scale, client: gpucache.Client) -> list[Row]:
    workload, side = scale.workload(GIB, 2 * MIB, 25), scale.of(8192)
    a, b, product = torch.randn(3, side, side, dtype=torch.bfloat16, device=DEVICE)

    def tflops(until: Callable[[], bool]) -> float:
        began, count = time.perf_counter(), 0
        while not count or not until():
            torch.matmul(a, b, out=product)
            wait_for_torch()
            count += 1
        return count * 2 * side**3 / 1e12 / (time.perf_counter() - began)

    def undisturbed() -> float:
        end = time.monotonic() + 0.025  # A transfer takes about this long.
        return tflops(lambda: time.monotonic() > end)

    def during(prepare: Callable[[], Start]) -> float:
        transfer = prepare()()
        rate = tflops(transfer.done)
        pages.finish(transfer)
        return rate

    rows = []
    with GpuMemory(open_device(0), workload.size_bytes, scale.kv()) as memory:
        for form in ("", "packed "):
            pages = EnginePages(client, workload, memory, packed=bool(form))
            for name, prepare in [("save", pages.next_save), ("load", pages.next_load)]:
                rates = {"undisturbed": undisturbed, OURS: partial(during, prepare)}
                work = f"matmuls during a {form}{name}"
                rows.append(in_turns(work, workload.rounds, rates, "TFLOP/s"))
            pages.check("a load during matmuls")
    return rows


class Engine:
    """A transformers model with KV memory that is registered once, as a serving engine's is.

    The main thread calls it. While `load` is set, each layer waits for its KV before it computes.
    """

    def __init__(self, scale: Scale) -> None:
        plan = models.plan("random:tiny" if scale.tiny else "random:llama-3-8b", None)
        self.model, self.cached_tokens = models.load_model(plan), scale.of(32 << 10)
        config = self.model.config
        self.prompt = torch.randint(config.vocab_size, [self.cached_tokens + NEW_TOKENS]).tolist()
        self.contract = gpucache.EngineBlockContract(
            model=plan.model,
            revision="1",
            dtype=plan.dtype,
            layers=config.num_hidden_layers,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            block_tokens=BLOCK_TOKENS,
        )
        shape = (
            config.num_hidden_layers,
            2,
            config.num_key_value_heads,
            self.cached_tokens,
            config.head_dim,
        )
        self.kv = torch.empty(shape, dtype=self.model.dtype, device=DEVICE)
        self.load: gpucache.Transfer | None = None
        for index, layer in enumerate(self.model.model.layers):
            layer.register_forward_pre_hook(partial(self._await_layer, index))

    def register(self, cache: gpucache.BlockCache) -> gpucache.PagedKV:
        return cache.register(list(self.kv.unflatten(3, (-1, BLOCK_TOKENS))), page_axis=2)

    def first_token(self, cached_tokens: int) -> DynamicCache:
        kv = DynamicCache(config=self.model.config)
        for index, (k, v) in enumerate(self.kv[:, :, None] if cached_tokens else []):
            kv.layers[index].lazy_initialization(k, v)
            kv.layers[index].keys, kv.layers[index].values = k, v
        tokens = torch.tensor([self.prompt[cached_tokens:]], device=DEVICE)
        self.model(tokens, past_key_values=kv, logits_to_keep=1).logits.argmax().item()
        return kv

    def _await_layer(self, index: int, *_: object) -> None:
        if self.load:
            self.load.wait_layer(index)


def first_token(
    scale: Scale,
    engine: Engine,
    host: gpucache.Client,
    gpu: gpucache.Client,
    gpu_server: EmbeddedServer,
) -> list[Row]:
    """A cached run makes the keys, looks them up, loads, and computes the prompt's last tokens."""
    cached, saved = engine.cached_tokens, torch.empty_like(engine.kv)
    for target, layer in zip(saved, engine.first_token(0).layers, strict=True):
        target[0], target[1] = layer.keys[0, :, :cached], layer.values[0, :, :cached]
    engine.kv.copy_(saved)
    keys = engine.contract.keys(engine.prompt[:cached])

    def restored(cache: gpucache.BlockCache, pages: gpucache.PagedKV) -> None:
        keys = engine.contract.keys(engine.prompt[:-1])
        stored = cache.lookup(keys)
        engine.load = pages.load(keys[:stored], range(stored))
        engine.first_token(cached)
        expect_count(engine.load.result(), cached // BLOCK_TOKENS)
        engine.load = None

    def restored_ms(cache: gpucache.BlockCache, pages: gpucache.PagedKV) -> float:
        engine.kv.fill_(math.nan)
        wait_for_torch()
        taken_s = seconds(partial(restored, cache, pages))
        if not torch.equal(engine.kv, saved):
            raise gpucache.Error("the restored KV differs from the saved KV")
        return 1e3 * taken_s

    contenders = {
        "prefill": lambda: 1e3 * seconds(partial(engine.first_token, 0)),
        "KV in place": lambda: 1e3 * seconds(partial(engine.first_token, cached)),
    }
    for name, client in [("host tier", host), ("GPU tier", gpu)]:
        pages = engine.register(cache := client.cache(engine.contract))
        expect_count(pages.save(keys, range(len(keys))).result(), len(keys))
        pages.load(keys, range(len(keys))).result()
        contenders[name] = partial(restored_ms, cache, pages)
    await_promotion(gpu_server)
    return [in_turns("first token", scale.rounds(3), contenders, "ms")]


def through_the_adapter(scale: Scale, engine: Engine, client: gpucache.Client) -> list[Row]:
    """Times `PrefixCache.generate` of one token, which loads all layers before it computes."""
    prefixes = PrefixCache(client, engine.model, revision="1", block_tokens=BLOCK_TOKENS)
    prompt = torch.tensor([engine.prompt], device=DEVICE)
    generate = partial(prefixes.generate, prompt, salt=secrets.token_bytes(16), max_new_tokens=1)
    generate()
    contenders = {OURS: lambda: 1e3 * seconds(generate)}
    row = in_turns("first token through the adapter", scale.rounds(3), contenders, "ms")
    expect_count(prefixes.restored_tokens, (1 + scale.rounds(3)) * engine.cached_tokens)
    return [row]
