"""What some models need and vLLM's build for CPUs lacks. An engine's process runs it.

Nothing here replaces a part of the scheduler or of the connector, and a GPU needs none of it.
"""

import importlib
import itertools
import sys
from unittest import mock

import torch


def import_models_without_torchvision():
    """vLLM's Qwen3.5 and LLaVA import torchvision, by way of image processors that go unused here.

    PyPI's torchvision does not load beside a torch for CPUs.
    """
    from transformers.utils import is_torchvision_available

    if not is_torchvision_available():
        names = ["", ".transforms", ".transforms.v2", ".transforms.v2.functional"]
        sys.modules.update({f"torchvision{name}": mock.MagicMock() for name in names})
        importlib.import_module("vllm.model_executor.models.qwen3_5")
        importlib.import_module("vllm.model_executor.models.llava")
        for name in names:
            del sys.modules[f"torchvision{name}"]


def keep_own_cache_for_mla():
    """vLLM turns its own cache off for MLA on a CPU, and a test would have nothing to compare with.

    An answer computed without a cache will not do, since that backend's logprobs for a prompt and
    for the same tokens after a hit differ by 0.1 or more.
    """
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keeping(config):
        is_on = config.cache_config.enable_prefix_caching
        update(config)
        config.cache_config.enable_prefix_caching = is_on

    CpuPlatform.check_and_update_config = staticmethod(keeping)


def add_mamba2_checkpoints():
    """Mamba2 keeps a state from the middle of a forward pass, which raises on a CPU.

    The CPU's scan gives only the last state, and the kernel that stores a state is for Triton.
    """
    from vllm.model_executor.layers.mamba import mamba_mixer2
    from vllm.model_executor.layers.mamba.ops import ssd_combined

    scan = ssd_combined._mamba_chunk_scan_combined_fwd

    def scan_by_chunks(x, dt, a, b, c, chunk_size, out, **options):
        if not options["return_intermediate_states"]:
            return scan(x, dt, a, b, c, chunk_size, out, **options)
        states, initial = [], options["initial_states"]
        request_starts = options["cu_seqlens"].tolist()
        for start, end in itertools.pairwise(options["cu_chunk_seqlens"].tolist()):
            if start not in request_starts:
                before = states[-1]
            else:
                before = None if initial is None else initial[request_starts.index(start)][None]
            own = options | {"initial_states": before, "cu_seqlens": torch.tensor([0, end - start])}
            part = slice(start, end)
            states.append(
                scan(x[part], dt[part], a, b[part], c[part], chunk_size, out[part], **own)
            )
        return torch.cat(states)

    ssd_combined._mamba_chunk_scan_combined_fwd = scan_by_chunks
    mamba_mixer2.store_prefill_checkpoint = _store_checkpoints


def _store_checkpoints(
    checkpoints, chunks, inputs, conv_pages, states, ssm_pages, starts, state_len
):
    for row, offset in enumerate(checkpoints.checkpoint_offsets.tolist()):
        if offset:
            page, end = checkpoints.state_indices[row], starts[row] + offset
            conv_pages[page, :, :state_len] = inputs[:, end - state_len : end]
            ssm_pages[page] = states[chunks[row]]
