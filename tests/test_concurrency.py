import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kagglekit import _concurrency
from kagglekit._concurrency import (
    CallTracker,
    DaemonThreadPool,
    Watchdog,
    call_with_deadline,
    get_worker_count,
    map_in_order,
    map_in_threads,
    map_with_watchdog,
)
from kagglekit._deadline import NO_DEADLINE, Deadline, DeadlineExceeded


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize(("variable", "expected"), [("", 8), ("3", 3), ("99", 8), ("0", 1), ("many", 8)])
def test_get_worker_count_is_capped_by_omp_num_threads(monkeypatch, variable, expected):
    monkeypatch.setattr(_concurrency, "cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert get_worker_count() == expected


def test_daemon_thread_pool_sets_only_its_own_torch_thread_count():
    original_count = torch.get_num_threads()
    with DaemonThreadPool(1, torch_thread_count=original_count + 1) as pool, ThreadPoolExecutor(1) as other_pool:
        assert pool.submit(torch.get_num_threads).result() == original_count + 1
        assert other_pool.submit(torch.get_num_threads).result() == original_count
    assert torch.get_num_threads() == original_count


def test_daemon_thread_pool_keeps_the_default_torch_thread_count_when_nested():
    def get_default_count():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    default_count = get_default_count()
    with DaemonThreadPool(1, torch_thread_count=default_count + 1) as pool:
        pool.submit(DaemonThreadPool, 1, torch_thread_count=1).result().shutdown()
    assert get_default_count() == default_count


def test_call_with_deadline_returns_raises_or_abandons(release):
    assert call_with_deadline(Deadline.after(1e11), lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        call_with_deadline(Deadline.after(1e6), lambda: 1 / 0)
    with pytest.raises(DeadlineExceeded):
        call_with_deadline(Deadline.after(0), release.wait)


def test_map_in_order_bounds_the_submitted_items():
    items = iter(range(100))
    with DaemonThreadPool(2) as pool:
        assert next(map_in_order(pool, str, items, max_pending_count=3)) == "0"
    assert next(items) == 4


def test_map_in_threads_keeps_the_order():
    assert list(map_in_threads(str, range(50))) == [str(item) for item in range(50)]
    assert list(map_in_threads(str, [])) == []


def test_watchdog_reports_only_an_armed_operation_that_is_overdue():
    times = [0.0]
    watchdog = Watchdog(clock=lambda: times[-1])
    watchdog.arm("file", timeout_seconds=5)
    times.append(4)
    assert watchdog.get_stalled_subject() is None
    times.append(6)
    assert watchdog.get_stalled_subject() == "file"
    watchdog.disarm()
    assert watchdog.get_stalled_subject() is None


def test_map_with_watchdog_reruns_a_stalled_item_on_a_new_thread(release, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    stalled_items = []

    def process_item(item, watchdog):
        if item == 2 and item not in stalled_items:
            watchdog.arm(item, timeout_seconds=0)
            release.wait()
        return item

    assert sorted(map_with_watchdog(process_item, range(9), stalled_items.append)) == list(range(9))
    assert stalled_items == [2]


def test_map_with_watchdog_starts_min_worker_count_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    barrier = threading.Barrier(3, timeout=60)
    results = map_with_watchdog(lambda item, watchdog: barrier.wait(), range(3), print, min_worker_count=3)
    assert sorted(results) == [0, 1, 2]


def test_map_with_watchdog_raises_at_the_deadline(release):
    with pytest.raises(DeadlineExceeded):
        list(map_with_watchdog(lambda item, watchdog: release.wait(), [0], print, Deadline.after(0)))


def test_call_tracker_is_busy_only_for_the_owner_of_a_running_call():
    tracker = CallTracker()

    def list_idle_states():
        return [tracker.wait_until_idle(owner, Deadline.after(0)) for owner in "ab"]

    assert tracker.call(["a"], list_idle_states) == [False, True]
    with pytest.raises(ZeroDivisionError):
        tracker.call(["a"], lambda: 1 / 0)
    assert tracker.wait_until_idle("a", NO_DEADLINE)
