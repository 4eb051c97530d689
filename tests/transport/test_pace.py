"""How parts and leases follow a link's rate, on a clock that the tests move."""

from types import SimpleNamespace

import pytest

from gpucache.base.threads import SYSTEM
from gpucache.transport.tcp.pace import Pace, Part

MIB = 1 << 20


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(SYSTEM, "now", lambda: clock.now_s)
    return clock


def begun(pace, lanes, size_bytes=None, due_at=1e9):
    parts = (Part(pace, size_bytes or pace.part_bytes, due_at) for _ in range(lanes))
    return [part for part in parts if part.begin()]


def run(clock, pace, lanes, rate, rounds=8, lane_rate=1e12):
    """Moves as many parts at once as may begin. Returns each round's time and number of parts."""
    seen = []
    for _ in range(rounds):
        parts = begun(pace, lanes)
        took_s = parts[0].size_bytes / min(rate / len(parts), lane_rate)
        clock.now_s += took_s
        for part in parts:
            part.crossed_bytes = part.size_bytes
            part.end()
        seen.append((took_s, len(parts)))
    return seen


@pytest.mark.parametrize("lanes", [2, 8])
@pytest.mark.parametrize("rate", [1e6, 1e7, 1e8, 1e9])
@pytest.mark.parametrize(("timeout_s", "lease_s"), [(60, 0.5), (5, 0.5), (1, 0.2)])
def test_a_lease_is_a_share_of_the_timeout_and_little_more_is_ever_on_its_way(
    clock, lanes, rate, timeout_s, lease_s
):
    pace = Pace(timeout_s, MIB)
    assert max(took_s for took_s, _ in run(clock, pace, lanes, rate)) < 2 * lease_s
    assert pace.lease_bytes == pytest.approx(max(rate * lease_s, 256 << 10), rel=0.01)


def test_a_fast_link_reaches_the_largest_parts_and_leases_in_four_rounds(clock):
    run(clock, pace := Pace(5, MIB), 8, 1e10, rounds=4)
    assert (pace.part_bytes, pace.lease_bytes) == (128 * MIB, 1024 * MIB)


def test_all_lanes_come_into_use_where_each_has_a_limit_of_its_own(clock):
    assert run(clock, Pace(5, MIB), 8, 1e9, lane_rate=2e6)[-1][1] == 8


def test_a_burst_that_a_slow_link_lets_through_does_not_make_the_parts_huge(clock):
    run(clock, pace := Pace(5, MIB), 1, 1e10, rounds=1)
    assert pace.part_bytes == MIB


def test_a_small_part_s_round_trip_does_not_pass_for_a_slow_link(clock):
    run(clock, pace := Pace(5, MIB), 2, 1e9)
    before, [part] = (pace.part_bytes, pace.lease_bytes), begun(pace, 1, MIB)
    clock.now_s, part.crossed_bytes = clock.now_s + 0.03, MIB
    part.end()
    assert (pace.part_bytes, pace.lease_bytes) == before


def test_a_part_that_gets_ahead_of_the_others_does_not_pass_for_a_faster_link(clock):
    run(clock, pace := Pace(5, MIB), 8, 10 * MIB)
    before, [lucky, *_] = pace.lease_bytes, begun(pace, 4, MIB)
    clock.now_s, lucky.crossed_bytes = clock.now_s + 0.1, MIB
    lucky.end()
    assert pace.lease_bytes == pytest.approx(before, rel=0.01)


def test_a_short_part_that_ends_with_a_long_one_does_not_pass_for_a_faster_link(clock):
    run(clock, pace := Pace(5, MIB), 1, 10 * MIB)
    before, parts = pace.lease_bytes, begun(pace, 1, 3 * MIB)
    clock.now_s += 0.35
    parts += begun(pace, 1, MIB)
    clock.now_s += 0.05
    for part in parts:
        part.crossed_bytes = part.size_bytes
        part.end()
    assert pace.lease_bytes == pytest.approx(before, rel=0.01)


def test_a_part_that_timed_out_shows_that_the_link_has_become_slow(clock):
    run(clock, pace := Pace(5, MIB), 2, 1e9)
    parts = begun(pace, 2)
    clock.now_s += 5
    for part in parts:
        part.crossed_bytes = 5 * MIB
        part.end()
    assert pace.lease_bytes == pytest.approx(MIB, abs=1)
    assert pace.part_bytes < MIB


def test_near_its_deadline_a_part_goes_alone_rather_than_make_two_late(clock):
    run(clock, pace := Pace(5, MIB), 2, 10 * MIB)
    assert len(begun(pace, 8, MIB, due_at=clock.now_s + 0.15)) == 1
