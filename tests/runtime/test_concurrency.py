import asyncio
import math
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mistral_serve.runtime import workers
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.runtime.many import for_each, in_order
from mistral_serve.runtime.places import Places
from mistral_serve.runtime.shared_jobs import SharedJobs


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def test_places_go_to_waiters_in_order_and_none_is_overtaken():
    async def main():
        places = Places(2)
        assert places.try_take()
        both, one = asyncio.create_task(places.take(2)), asyncio.create_task(places.take(1))
        await settle()
        assert (both.done(), one.done(), places.try_take()) == (False, False, False)
        places.give_back()
        await settle()
        assert (both.done(), one.done()) == (True, False)
        places.give_back(2)
        await settle()
        assert (one.done(), places.free) == (True, 1)

    asyncio.run(main())


@given(st.lists(st.tuples(st.sampled_from(["take", "cancel", "give", "pause"]), st.integers(1, 3)), max_size=25))
def test_no_place_is_lost_or_made_whenever_waiters_leave(steps):
    async def main():
        places, waiters, held = Places(3), [], []

        async def take(count):
            await places.take(count)
            held.append(count)

        for step, number in steps:
            if step == "take":
                waiters.append(asyncio.create_task(take(number)))
                await asyncio.sleep(0)
            elif step == "cancel" and waiters:
                waiters.pop(number % len(waiters)).cancel()
            elif step == "give" and held:
                places.give_back(held.pop())
            elif step == "pause":
                await settle()
            assert sum(held) <= 3
        for waiter in waiters:
            waiter.cancel()
        await settle()
        assert places.free == 3 - sum(held)

    asyncio.run(main())


def taken_by(team, places):
    return sum(places.try_take(1, team) for _ in range(100))


def test_a_lone_team_takes_every_place_and_others_get_in_past_the_limit():
    places = Places(16)

    assert [taken_by(team, places) for team in "abcda"] == [16, 2, 1, 1, 0]


def test_the_places_that_a_full_team_gives_back_go_to_another_until_both_have_half():
    places, gained = Places(16), []
    assert (taken_by("a", places), taken_by("b", places)) == (16, 2)
    for _ in range(9):
        places.give_back(1, "a")
        gained.append((taken_by("a", places), taken_by("b", places)))

    assert gained == [(0, 1)] * 6 + [(0, 0)] * 2 + [(1, 0)]


def test_one_teams_waiting_rows_keep_no_other_team_out():
    async def main():
        places = Places(4)
        assert taken_by("a", places) == 4
        row = asyncio.create_task(places.take(1, "a"))
        await settle()
        assert (places.try_take(1, "a"), places.try_take(1, "b"), row.done()) == (False, True, False)
        places.give_back(2, "a")
        await settle()
        assert row.done()

    asyncio.run(main())


def test_a_waiter_that_leaves_just_as_it_is_served_gives_its_place_back():
    async def main():
        places = Places(1)
        places.try_take()
        waiter = asyncio.create_task(places.take())
        await settle()
        places.give_back()
        waiter.cancel()
        await settle()
        assert (waiter.cancelled(), places.free) == (True, 1)

    asyncio.run(main())


def test_a_place_that_another_thread_gives_back_wakes_its_waiter():
    places = Places(1)
    asyncio.run(places.take())

    async def main():
        waiter = asyncio.create_task(places.take())
        await settle()
        threading.Thread(target=places.give_back).start()
        await waiter  # with no timer, which would wake this loop by itself

    elsewhere = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    elsewhere.start()
    elsewhere.join(20)
    assert not elsewhere.is_alive()


def test_results_keep_their_order_and_only_so_many_are_under_way():
    under_way, most = set(), []

    async def work(item):
        under_way.add(item)
        most.append(len(under_way))
        for _ in range(item):
            await asyncio.sleep(0)
        under_way.remove(item)
        return -item

    assert asyncio.run(in_order(work, [9, 1, 5, 2, 7], 3)) == [-9, -1, -5, -2, -7]
    assert max(most) == 3


def test_the_first_failure_cancels_the_rest_and_takes_no_more_items():
    items, cancelled = iter(range(9)), []

    async def work(item):
        if item == 2:
            raise KeyError
        try:
            await asyncio.Future()
        finally:
            cancelled.append(item)

    async def main():
        running = asyncio.create_task(for_each(work, items, 3))
        await asyncio.wait([running], timeout=20)
        assert isinstance(running.exception(), KeyError)
        assert (cancelled, next(items)) == ([0, 1], 3)

    asyncio.run(main())


def test_shared_results_are_kept_for_the_latest_keys_and_exceptions_are_not():
    jobs, started = SharedJobs(kept=2), []

    def ask(key):
        def submit():
            started.append(key)
            future = Future()
            future.set_exception(OSError()) if key == "!" else future.set_result(key.upper())
            return future

        return asyncio.run(jobs.result(key, submit))

    assert "".join(map(ask, "abacab")) == "ABACAB"
    assert started == ["a", "b", "c", "b"]
    for _ in range(2):
        with pytest.raises(OSError):  # noqa: PT011
            ask("!")
    assert started.count("!") == 2


def test_a_shared_job_that_has_not_begun_lives_until_its_last_caller_leaves():
    async def main():
        jobs, future = SharedJobs(kept=2), Future()
        callers = [asyncio.create_task(jobs.result("key", lambda: future)) for _ in range(2)]
        for caller in callers:
            await settle()
            assert not future.cancelled()
            caller.cancel()
        await settle()
        assert future.cancelled()

    asyncio.run(main())


def test_a_small_job_passes_a_large_one():
    pool, release = workers.Workers("test", {10: 1, math.inf: 1}), threading.Event()
    large = pool.submit(11, release.wait, 60)

    assert pool.submit(10, large.done).result(120) is False
    release.set()


def test_an_idle_worker_ends_and_a_later_job_gets_a_new_one(monkeypatch):
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.01)
    pool = workers.Workers("test", {math.inf: 1})
    first = pool.submit(0, threading.current_thread).result(60)
    first.join(60)

    assert not first.is_alive()
    assert pool.submit(0, threading.current_thread).result(60) is not first


def test_an_interrupt_of_a_caller_that_blocks_cancels_its_work(monkeypatch):
    started, cancelled = threading.Event(), threading.Event()

    async def work():
        try:
            started.set()
            await asyncio.sleep(3600)
        finally:
            cancelled.set()

    def interrupted_wait(future):
        started.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(Future, "result", interrupted_wait)
    with pytest.raises(KeyboardInterrupt):
        wait_for(work())

    assert cancelled.wait(20)


def test_callers_that_block_open_no_files_of_their_own():
    before, everyone = psutil.Process().num_fds(), Future()
    waiting = threading.Semaphore(0)

    async def work():
        waiting.release()
        await asyncio.wrap_future(everyone)

    with ThreadPoolExecutor(50) as pool:
        for _ in range(50):
            pool.submit(wait_for, work())
        assert all(waiting.acquire(timeout=20) for _ in range(50))
        opened = psutil.Process().num_fds() - before
        everyone.set_result(None)

    assert opened < 50


def test_work_goes_on_in_a_fork_and_after_the_main_thread_has_ended():
    script = """
import os, signal, threading
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.runtime.workers import TEXT_WORKERS

def say(word):
    print(wait_for(TEXT_WORKERS.run(1, str.upper, word)), flush=True)

def hold_the_lane():
    with next(iter(TEXT_WORKERS._lanes.values()))._changed:
        held.set()
        forked.wait()

for _ in range(2):
    say("parent")
held, forked = threading.Event(), threading.Event()
threading.Thread(target=hold_the_lane).start()  # as a worker does for a moment after each job
held.wait()
if not os.fork():
    signal.alarm(30)
    say("child")
    os._exit(0)
forked.set()
os.wait()
threading.Thread(target=lambda: threading.main_thread().join() or say("late")).start()
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)

    assert printed.split() == ["PARENT", "PARENT", "CHILD", "LATE"]
