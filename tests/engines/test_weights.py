"""Naming weights by their content."""

import random

import pytest
import torch

from gpucache.engines.weights import name_weights


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        "large": torch.randn(1500, 1001, generator=generator).bfloat16(),
        "scale": torch.tensor(0.5),
        "packed": torch.randint(256, (77,), dtype=torch.uint8, generator=generator),
        "fp8": torch.randn(64, 32, generator=generator).to(torch.float8_e4m3fn).t(),
    }


def test_equal_weights_get_one_name_in_any_order_at_any_address_and_with_any_threads():
    name = name_weights(weights().items())
    moved = weights() | {"packed": torch.cat([torch.zeros(3).byte(), weights()["packed"]])[3:]}
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert name_weights(reversed(moved.items())) == name
    finally:
        torch.set_num_threads(threads)
    assert name_weights(weights(1).items()) != name


def test_the_name_is_the_same_in_every_release():
    assert (
        name_weights([("w", torch.arange(100_000, dtype=torch.int32))])
        == "9338fdc90e26ba20a1fb95d483d19526"
    )


def test_any_one_bit_changes_the_name():
    rng, large = random.Random(0), weights()["large"]
    data = large.view(-1).view(torch.uint8)
    names = {name_weights([("w", large)])}
    places = [0, len(data) - 1, *rng.sample(range(len(data)), 62)]
    for count, place in enumerate(places):
        data[place] ^= 1 << count % 8
        names.add(name_weights([("w", large)]))
    assert len(names) == 1 + len(places)


@pytest.mark.parametrize("column", range(4))
def test_changes_that_would_cancel_in_a_plain_sum_change_the_name(column):
    usual = weights()["large"].view(-1)
    negated, swapped, rolled = usual.clone(), usual.clone(), usual.clone()
    negated[[column, column + 4]] *= -1
    swapped[[column, column + 4]] = usual[[column + 4, column]]
    rolled[:32768] = usual[:32768].roll(16384)  # Two whole rows change places.
    assert len({name_weights([("w", each)]) for each in (usual, negated, swapped, rolled)}) == 4


def test_names_shapes_and_dtypes_count_and_so_does_a_transposition():
    square = torch.arange(16, dtype=torch.int32).view(4, 4)
    others = [square, square.t(), square.view(2, 8), square.view(torch.float32), square[:, :2]]
    names = {name_weights([("w", each)]) for each in others} | {name_weights([("v", square)])}
    assert len(names) == len(others) + 1


def test_a_single_value_has_one_name_whatever_its_strides():
    forms = torch.ones(1), torch.ones(1, 2)[:, 0], torch.tensor(1.0).expand(1)
    assert len({name_weights([("w", each)]) for each in forms}) == 1


def test_a_tensor_that_wraps_others_is_named_by_them():
    from torch.testing._internal.two_tensor import TwoTensor

    def name(second):
        return name_weights([("w", TwoTensor(torch.ones(4), torch.full((4,), second)))])

    assert name(2.0) == name(2.0) != name(3.0)


def test_a_tensor_without_content_is_refused():
    with pytest.raises(ValueError, match="'w' is on the meta device"):
        name_weights([("w", torch.empty(4, device="meta"))])


@pytest.mark.gpu
def test_a_gpu_gives_the_name_that_a_cpu_gives():
    on_cpu = weights() | {"pieces": torch.randn(20_000_001)}
    mixed = {name: each if name == "scale" else each.cuda() for name, each in on_cpu.items()}
    assert name_weights(mixed.items()) == name_weights(on_cpu.items())
