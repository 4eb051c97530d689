from gpucache.base.deadline import timed_out
from gpucache.routing.breaker import Breaker


def test_only_a_slow_failure_trips_it_and_a_success_resets_it():
    breaker = Breaker()
    breaker.failed(0, None)
    assert breaker.tripped_by is None
    breaker.failed(0, slow := timed_out())
    assert breaker.tripped_by is slow
    breaker.succeeded(0)
    assert breaker.tripped_by is None


def test_pauses_grow_to_half_a_second_and_are_never_nothing():
    breaker, pauses = Breaker(), []
    for _ in range(8):
        breaker.failed(0, None)
        pauses.append(breaker.retry_at)
    assert pauses == [0.02, 0.04, 0.08, 0.16, 0.32, 0.5, 0.5, 0.5]
    breaker.succeeded(0)
    assert breaker.retry_at == 0.02
