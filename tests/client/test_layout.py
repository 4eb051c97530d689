import numpy as np
import pytest
import torch

import gpucache
from gpucache.client.pages.layout import Layout

CONTRACT = gpucache.EngineBlockContract(
    model="m", revision="r", dtype="float16", layers=2, kv_heads=4, head_dim=32, block_tokens=16
)


def zeros(*shape, dtype=torch.float16):
    return [torch.zeros(shape, dtype=dtype) for _ in range(2)]


@pytest.mark.parametrize(
    ("layers", "complaint"),
    [
        (zeros(2, 10, 16, 4, 32)[:1], "layers is 2 in the contract but 1 in the tensors"),
        (zeros(2, 10, 16, 4, 32, dtype=torch.bfloat16), 'dtype is "float16" .* "bfloat16"'),
        (zeros(2, 10, 16, 2, 32), "^kv_heads is 4 in the contract but 2 in layer 0[^;]*; correct"),
        (zeros(10, 2, 2, 16, 32), "^kv_heads is 4 in the contract but 2 in layer 0[^;]*; correct"),
        (zeros(2, 10, 16, 4, 16), "^head_dim is 32 in the contract but 16"),
        (zeros(2, 10, 32, 4, 32), "^block_tokens is 16 in the contract but 32"),
        (zeros(2, 10, 16, 8, 16), "^kv_heads is 4 .* but 8 .*; head_dim is 32 .* but 16"),
        ([zeros(10, 8, 8, 32)] * 2, "^kv_heads is 4 .* but 8 .*; block_tokens is 16 .* but 8"),
        (zeros(10, 8000, dtype=torch.uint8), "do not make up the contract's 8192 bytes"),
        (zeros(2, 2, 16, 4, 32), "give page_axis"),
        (zeros(2, 0, 16, 4, 32), "has no pages"),
        ([zeros(2, 10, 16, 4, 32)[0], zeros(2, 11, 16, 4, 32)[0]], "the layers differ"),
        ([each.expand(2, 10, 16, 4, 32) for each in zeros(2, 1, 16, 4, 32)], "overlaps itself"),
        ([each.requires_grad_() for each in zeros(2, 10, 16, 4, 32)], "layer 0 .* cannot be used"),
        ([np.frombuffer(bytes(81920), np.uint8).reshape(10, -1)] * 2, "is read-only"),
        (["k", "v"], "no tensor"),
        (None, "must be a list"),
    ],
)
def test_a_wrong_tensor_gets_one_line_that_names_the_cause(layers, complaint):
    with pytest.raises(gpucache.InvalidArgument, match=complaint) as raised:
        Layout.of(CONTRACT, layers, None)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("layers", "page_axis", "pages", "pages_per_block"),
    [
        (zeros(2, 16, 16, 4, 32), None, 16, 1),
        (zeros(16, 2, 16, 4, 32), None, 16, 1),
        (zeros(2, 1, 16, 4, 32), None, 1, 1),
        (zeros(2, 2, 16, 4, 32), 1, 2, 1),
        (zeros(16, 10, 4, 64), 1, 10, 1),
        (zeros(2, 64, 4, 4, 32), None, 64, 4),
        (zeros(2, 64, 4, 32), None, 64, 16),
        (zeros(2, 10, 4, 32, 16), None, 10, 1),
        (zeros(2, 10, 16, 1, 128), None, 10, 1),
        (zeros(2, 10, 4, 4, 16, 8), None, 10, 1),
        ([zeros(10, 4, 16, 32)] * 2, None, 10, 1),
        (zeros(10, 8192, dtype=torch.uint8), None, 10, 1),
        (dict(enumerate(zeros(2, 10, 16, 4, 32))), None, 10, 1),
        (np.zeros((2, 2, 10, 16, 4, 32), np.float16), None, 10, 1),
    ],
)
def test_pages_are_counted_from_the_shape(layers, page_axis, pages, pages_per_block):
    layout = Layout.of(CONTRACT, layers, page_axis)
    assert (layout.page_count, layout.pages_per_block) == (pages, pages_per_block)
