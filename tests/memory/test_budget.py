import pytest

from gpucache.errors import ConfigError
from gpucache.memory.budget import (
    INDEX_BYTES_PER_BLOCK,
    LEAST_REQUEST_BYTES,
    MOST_REQUEST_BYTES,
    MemoryBudget,
    max_blocks,
)
from gpucache.memory.headroom import Headroom

MIB, GIB = 1 << 20, 1 << 30
STAGING = 64 * MIB


def plan(host, headroom, gpu=0):
    return MemoryBudget.plan(host, gpu, STAGING, Headroom(headroom, "the cgroup /pod"))


@pytest.mark.parametrize("gpu", [0, 8 * GIB])
def test_a_size_is_granted_exactly_if_it_fits_with_its_overhead_and_else_refused(gpu):
    asked = 3 * GIB + 1
    needed = asked + STAGING + (max_blocks(asked) + max_blocks(gpu)) * INDEX_BYTES_PER_BLOCK
    limits = {"host": asked, "gpu": gpu, "staging": STAGING, "carrier": asked}
    needed += LEAST_REQUEST_BYTES
    assert plan(asked, needed, gpu).limits == limits | {"requests": LEAST_REQUEST_BYTES}
    assert plan(asked, needed + GIB, gpu).limits == limits | {"requests": MOST_REQUEST_BYTES}
    with pytest.raises(ConfigError, match=r"the cgroup /pod; lower --host-memory"):
        plan(asked, needed - 1, gpu)


@pytest.mark.parametrize("headroom", [200 * MIB, GIB, 100 * GIB, 4096 * GIB])
def test_the_default_shrinks_to_fit_and_leaves_most_to_engines(headroom):
    budget = plan(None, headroom)
    assert min(headroom // 8, 64 * GIB) <= budget.limits["host"] <= min(headroom // 4, 64 * GIB)
    assert budget.limits["host"] + budget.index_limit_bytes + STAGING <= headroom


def test_even_the_default_is_refused_where_nothing_fits():
    with pytest.raises(ConfigError, match="does not fit"):
        plan(None, 0)


def test_an_account_cannot_be_overdrawn():
    budget = plan(MIB, GIB)
    budget.charge("host", MIB)
    with pytest.raises(AssertionError, match="overdraw"):
        budget.charge("host", 1)
    budget.refund("host", 10)
    assert budget.allocated == dict.fromkeys(budget.limits, 0) | {"host": MIB - 10}


def test_carriers_and_host_blocks_share_one_room():
    budget = plan(MIB, GIB)
    budget.charge("host", MIB - 10)
    budget.charge("carrier", 10)
    for account in ("host", "carrier"):
        with pytest.raises(AssertionError, match="overdraw"):
            budget.charge(account, 1)
