import gc
import threading
import weakref

import pytest

from gpucache.base.threads import MAX_HELPERS, JobQueue, PromptExecutor, ThreadPool
from gpucache.errors import Fault


def test_as_many_jobs_run_at_once_as_there_are_threads_and_the_rest_follow():
    together, ran_on = threading.Barrier(3, timeout=60), set()

    def job():
        ran_on.add(threading.get_ident())
        return together.wait()

    with PromptExecutor(3, "worker") as workers:
        futures = [workers.submit(job) for _ in range(9)]
    assert sorted(each.result(0) for each in futures) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert len(ran_on) == 3


def test_a_cancelled_job_never_runs_and_a_failed_one_leaves_its_thread_at_work():
    go, ran = threading.Event(), []
    with PromptExecutor(1, "worker") as workers:
        failing = workers.submit(lambda: go.wait(60) / 0)
        cancelled = workers.submit(lambda: ran.append("cancelled"))
        workers.submit(lambda: ran.append("last"))
        assert cancelled.cancel()
        go.set()
    assert isinstance(failing.exception(0), ZeroDivisionError)
    assert ran == ["last"]


def test_a_thread_that_cannot_start_costs_only_that_job(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    ran = []
    with PromptExecutor(1, "worker") as workers:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            with pytest.raises(RuntimeError):
                workers.submit(lambda: ran.append("refused"))
        workers.submit(lambda: ran.append("next")).result(60)
    assert ran == ["next"]
    with pytest.raises(RuntimeError):
        workers.submit(lambda: ran.append("too late"))


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_job_that_fails_or_is_refused_is_let_go_without_a_collection(monkeypatch, has_threads):
    class Job:
        def __call__(self):
            raise RuntimeError("it failed")

    def attempt(workers, job):
        try:
            workers.submit(job).exception(60)
        except RuntimeError:
            assert not has_threads
        return weakref.ref(job)

    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", Job())
    gc.disable()
    try:
        with PromptExecutor(1, "worker") as workers:
            job = attempt(workers, Job())
        assert job() is None
    finally:
        gc.enable()


def test_a_call_with_more_parts_than_there_are_helpers_does_the_rest_itself():
    pool, together = ThreadPool(), threading.Barrier(MAX_HELPERS + 1, timeout=60)

    def meet():
        together.wait()
        return threading.get_ident()

    for _ in range(2):  # The second call needs the helpers that the first gave back.
        threads = pool.run([meet] * (MAX_HELPERS + 1) + [threading.get_ident] * 3)
        assert len(set(threads)) == MAX_HELPERS + 1
        assert threads[-3:] == [threading.get_ident()] * 3
    pool.close()


def test_a_job_queue_runs_its_jobs_in_order_and_refuses_those_past_its_limit():
    pool, began, go, ended, ran = ThreadPool(), *(threading.Event() for _ in range(3)), []
    queue = JobQueue(pool, at_once=1, most_queued=2)
    queue.add(lambda: (began.set(), go.wait(60), ran.append("first")))
    assert began.wait(60)
    queue.add(lambda: ran.append("second"))
    queue.add(ended.set)
    with pytest.raises(Fault, match="2 calls wait for a thread"):
        queue.add(lambda: ran.append("refused"))
    go.set()
    assert ended.wait(60)
    assert ran == ["first", "second"]
    pool.close()
