"""Sparse attention in plain torch, since vLLM has none for CPUs. An engine's process runs it.

The model, its two caches, their pages and the scheduler stay vLLM's own. Only the kernels are
replaced, under the backend for Intel's GPUs, whose metadata needs no kernel.
"""

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.mla import xpu_mla_sparse
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

_FP8_MAX = 448


def install():
    choose, update = CpuPlatform.get_attn_backend_cls, CpuPlatform.check_and_update_config

    def choosing(selected_backend, attn_selector_config, **options):
        if attn_selector_config.use_sparse:
            return f"{xpu_mla_sparse.__name__}.XPUMLASparseBackend"
        return choose(selected_backend, attn_selector_config, **options)

    def updating(config):
        """For MLA on a CPU, vLLM would change the blocks, and turn off its cache and chunks."""
        cache, scheduler = config.cache_config, config.scheduler_config
        asked = cache.block_size, cache.enable_prefix_caching, scheduler.max_num_batched_tokens
        update(config)
        if config.model_config and hasattr(config.model_config.hf_text_config, "index_topk"):
            cache.block_size, cache.enable_prefix_caching, scheduler.max_num_batched_tokens = asked
            scheduler.enable_chunked_prefill = True

    CpuPlatform.get_attn_backend_cls = staticmethod(choosing)
    CpuPlatform.check_and_update_config = staticmethod(updating)
    builder = xpu_mla_sparse.XPUMLASparseMetadataBuilder
    DeepseekV32IndexerBackend.get_builder_cls = staticmethod(lambda: builder)
    deepseek_v2.per_token_group_quant_fp8 = lambda rows, *_, **__: _quantise(rows)
    SparseAttnIndexer.forward = _choose_tokens
    xpu_mla_sparse.XPUMLASparseImpl.do_kv_cache_update = _write_latents
    xpu_mla_sparse.XPUMLASparseImpl.forward_mqa = _attend
    xpu_mla_sparse.XPUMLASparseImpl.record_logical_topk_ready = lambda _: None


def _choose_tokens(indexer, hidden_states, queries, keys, head_weights):
    """Caches each key as FP8 with its scale, and leaves each token's best earlier ones."""
    context, pages = get_forward_context(), indexer.k_cache.kv_cache
    if not context.attn_metadata:
        return indexer.topk_indices_buffer
    step = context.attn_metadata[indexer.k_cache.prefix]
    _write(pages, step.slot_mapping, torch.cat([x.view(torch.uint8) for x in _quantise(keys)], 1))
    indexer.topk_indices_buffer.fill_(-1)
    for token, slot in enumerate(step.slot_mapping.tolist()):
        page_id, offset = divmod(slot, pages.shape[1])
        position = _table(step, token).tolist().index(page_id) * pages.shape[1] + offset
        rows = _read(pages, step, token, torch.arange(position + 1))
        earlier = rows[:, :-4].view(torch.float8_e4m3fn).float() * rows[:, -4:].view(torch.float32)
        scores = head_weights[token].float() @ (queries[token].float() @ earlier.T).relu()
        best = scores.topk(min(indexer.topk_tokens, position + 1)).indices
        indexer.topk_indices_buffer[token, : len(best)] = best
    return indexer.topk_indices_buffer


def _write_latents(attention, latents, rotary_keys, pages, slots, *_):
    if pages.numel():
        _write(pages, slots, torch.cat([latents, rotary_keys.squeeze(1)], 1))


def _attend(attention, queries, pages, step, layer):
    outputs = []
    for token, query in enumerate(torch.cat(queries, -1)):
        chosen = attention.topk_indices_buffer[token]
        rows = _read(pages, step, token, chosen[chosen >= 0])
        weights = (query @ rows.T * attention.scale).softmax(-1)
        outputs.append(weights @ rows[:, : attention.kv_lora_rank])
    return torch.stack(outputs), None


def _quantise(rows):
    scales = rows.float().abs().amax(1, keepdim=True).clamp(min=1e-6) / _FP8_MAX
    return (rows / scales).to(torch.float8_e4m3fn), scales


def _table(step, token):
    return step.block_table[step.req_id_per_token[token]]


def _write(pages, slots, rows):
    pages[slots // pages.shape[1], slots % pages.shape[1]] = rows


def _read(pages, step, token, positions):
    return pages[_table(step, token)[positions // pages.shape[1]], positions % pages.shape[1]]
