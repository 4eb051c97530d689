"""SGLang's own pools, small and on the CPU. Their contents are read by SGLang's own code too."""

import hashlib

import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

PAGE, LAYERS, PAGES = 16, 3, 320
_DEVICE = {"layer_num": LAYERS, "device": "cpu", "enable_memory_saver": False}
_HOST = {"pin_memory": False, "io_backend": "direct", "start_layer": 0, "end_layer": LAYERS}


def mha_device(page=PAGE, dtype=torch.bfloat16, heads=2, dim=8, **more):
    return MHATokenToKVPool(
        PAGES * page, page, dtype, heads, dim, enable_alt_stream=False, **_DEVICE, **more
    )


def mha(layout="page_first", kind=MHATokenToKVPoolHost, **shape):
    return _host(kind, mha_device(**shape), layout)


def asymmetric(layout):
    return mha(layout, AsymmetricMHATokenToKVPoolHost, v_head_dim=4)


def mla_device():
    return MLATokenToKVPool(PAGES * PAGE, PAGE, torch.bfloat16, 24, 8, **_DEVICE)


def mla(layout="page_first"):
    return _host(MLATokenToKVPoolHost, mla_device(), layout, target_layer_num=LAYERS)


def indexer(layout="page_first"):
    keys = info.IndexKeyBufferInfo(
        page_size=PAGE,
        buffers=tuple(torch.zeros(PAGES, PAGE * 132, dtype=torch.uint8) for _ in range(LAYERS)),
        compress_ratio=1,
        key_layout=info.IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES,
    )
    return DSAIndexerPoolHost(
        keys,
        layer_mapping={layer: layer for layer in range(LAYERS)},
        target_device_layer_num=LAYERS,
        num_host_pages=PAGES,
        transfer_page_size=PAGE,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.bfloat16,
        pin_memory=False,
        io_backend="direct",
    )


def mamba(layout="page_first"):
    state = info.MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 16, 2, 4, 4),
        conv=(torch.zeros(LAYERS, 16, 8, 3, dtype=torch.bfloat16),),
    )
    return MambaPoolHost(state, 2, 0, device_capacity=16, pin_memory=False, layout=layout)


def _host(kind, device, layout, **more):
    buffers = device.get_device_pool_infos()[0].buffer_info
    size = {"device_capacity_tokens": device.size}
    return kind(buffers, 1, 0, device.page_size, layout, **size, **_HOST, **more)


def hashes(count):
    return [hashlib.sha256(b"%d" % place).hexdigest() for place in range(count)]


def indices(pool, pages):
    return (
        torch.tensor(list(pages))[:, None] * pool.page_size + torch.arange(pool.page_size)
    ).ravel()


def _buffers(pool):
    names = ("kv_buffer", "index_k_with_scale_buffer", "temporal_buffer", "conv_buffer")
    found = [getattr(pool, name, None) for name in names]
    groups = [each if isinstance(each, list | tuple) else [each] for each in found]
    return [each.view(torch.uint8) for group in groups for each in group if each is not None]


def scrambled(pool, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for buffer in _buffers(pool):
        buffer.random_(generator=generator)
    return pool


def read(pool, pages):
    if isinstance(pool, AsymmetricMHATokenToKVPoolHost):  # it has no `get_data_page`
        halves = [each.view(torch.uint8).reshape(pool.page_num, -1) for each in pool.kv_buffer]
        return [b"".join(half[page].numpy().tobytes() for half in halves) for page in pages]
    flat = (pool.get_data_page(page * pool.page_size) for page in pages)
    return [each.contiguous().view(torch.uint8).numpy().tobytes() for each in flat]
