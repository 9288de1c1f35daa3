"""Run work on daemon threads, with bounded memory, deadlines, and a watchdog for calls that never return."""

import atexit
import os
import queue
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from joblib import cpu_count

from ._deadline import NO_DEADLINE, Clock, Deadline, DeadlineExceeded

_MAX_WORKER_COUNT = 32
_PENDING_ITEMS_PER_WORKER = 4
_WATCHDOG_POLL_SECONDS = 0.1
_EXIT_TIMEOUT_SECONDS = 3.0

_live_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_torch_default_lock = threading.Lock()


def get_worker_count() -> int:
    """Return the number of CPUs that this process may use, capped by OMP_NUM_THREADS."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    maximum = int(requested) if requested.isdigit() else _MAX_WORKER_COUNT
    return max(1, min(cpu_count(), maximum))


def _set_torch_thread_count(torch: Any, thread_count: int | None) -> None:
    """Set torch's thread count in a new thread, and leave the count with which later threads start as it is."""
    with _torch_default_lock:
        default_count = torch.get_num_threads()  # This also initialises the thread, which would undo the next line.
        torch.set_num_threads(thread_count)
        # The setting is per thread, but the latest call also becomes the default. The thread that created the pool
        # cannot restore that: it may itself be a worker with a lower count.
        restoring_thread = threading.Thread(target=torch.set_num_threads, args=(default_count,), daemon=True)
        restoring_thread.start()
        restoring_thread.join()


class DaemonThreadPool(Executor):
    """An executor whose threads do not block the interpreter's exit, as those of ThreadPoolExecutor do.

    If torch is imported, each thread limits it to `torch_thread_count` intra-op threads: running whole batches in
    parallel is faster than splitting every small operator.
    """

    def __init__(self, worker_count: int, torch_thread_count: int | None = None) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._torch_thread_count = torch_thread_count
        self._worker_count = 0
        for _ in range(worker_count):
            self.add_worker()

    def add_worker(self) -> None:
        """Start one more thread, for example to replace one that is stuck."""
        torch = sys.modules.get("torch") if self._torch_thread_count else None
        if torch:
            torch.get_num_threads()  # Initialise the caller before the default changes for a moment.
        is_ready = threading.Event()
        thread = threading.Thread(target=self._run_worker, args=(torch, is_ready), daemon=True)
        thread.start()
        _live_threads.add(thread)
        self._worker_count += 1
        is_ready.wait()

    def _run_worker(self, torch: Any, is_ready: threading.Event) -> None:
        if torch:
            _set_torch_thread_count(torch, self._torch_thread_count)
        is_ready.set()
        while job := self._jobs.get():
            future, function = job
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            del job, future, function  # An idle thread must not keep the last batch in memory.

    def submit[Result](self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        future: Future[Result] = Future()
        self._jobs.put((future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Let each thread end after the queued jobs. This never waits, because a thread may be stuck."""
        for _ in range(self._worker_count):
            self._jobs.put(None)


@atexit.register
def _join_live_threads() -> None:
    # A daemon thread that returns from native code during interpreter shutdown aborts the process.
    deadline = Deadline.after(_EXIT_TIMEOUT_SECONDS)
    for thread in list(_live_threads):
        thread.join(deadline.timeout)


def wait_for_result[Result](future: Future[Result], deadline: Deadline) -> Result:
    """Return the result of `future`, or raise DeadlineExceeded and leave it running."""
    if not wait([future], deadline.timeout).done:
        raise DeadlineExceeded
    return future.result()


def call_with_deadline[Result](deadline: Deadline, function: Callable[[], Result]) -> Result:
    """Return `function()`, or raise DeadlineExceeded and abandon the call."""
    if not deadline.is_finite:
        return function()
    with DaemonThreadPool(1) as pool:
        return wait_for_result(pool.submit(function), deadline)


def map_in_order[Item, Result](
    pool: Executor,
    function: Callable[[Item], Result],
    items: Iterable[Item],
    max_pending_count: int,
    deadline: Deadline = NO_DEADLINE,
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, with at most `max_pending_count` calls submitted to `pool`."""
    remaining_items = iter(items)
    pending = deque(pool.submit(function, item) for item in islice(remaining_items, max_pending_count))
    try:
        while pending:
            result = wait_for_result(pending[0], deadline)
            pending.popleft()
            pending.extend(pool.submit(function, item) for item in islice(remaining_items, 1))
            yield result
    finally:
        for future in pending:
            future.cancel()


def _create_pool(item_count: int, min_worker_count: int = 1) -> tuple[DaemonThreadPool, int]:
    """Return a pool that shares every CPU among `item_count` items, and the bound on its pending items."""
    cpu_total = get_worker_count()
    worker_count = max(min(min_worker_count, _MAX_WORKER_COUNT), min(cpu_total, item_count))
    pool = DaemonThreadPool(worker_count, torch_thread_count=max(1, cpu_total // worker_count))
    return pool, _PENDING_ITEMS_PER_WORKER * worker_count


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], deadline: Deadline = NO_DEADLINE
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computed on every CPU."""
    item_list = list(items)
    pool, max_pending_count = _create_pool(len(item_list))
    with pool:
        yield from map_in_order(pool, function, item_list, max_pending_count, deadline)


class CallTracker:
    """Counts the running calls of each owner, to tell an abandoned call that was slow from one that never returns."""

    def __init__(self) -> None:
        self._call_counts: Counter[Hashable] = Counter()
        self._condition = threading.Condition()

    def call[Result](self, owners: Iterable[Hashable], function: Callable[[], Result]) -> Result:
        """Return `function()`, which counts as a call of each of `owners` while it runs."""
        counts = Counter(owners)
        with self._condition:
            self._call_counts += counts
        try:
            return function()
        finally:
            with self._condition:
                self._call_counts -= counts
                self._condition.notify_all()

    def wait_until_idle(self, owner: Hashable, deadline: Deadline) -> bool:
        """Return whether every call of `owner` returns before `deadline`."""
        with self._condition:
            return self._condition.wait_for(lambda: owner not in self._call_counts, deadline.timeout)


class Watchdog:
    """Lets a worker declare the blocking operation that it is in, so that another thread can detect a stall."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._operation: tuple[object, Deadline] | None = None

    def arm(self, subject: object, timeout_seconds: float) -> None:
        """Declare that an operation on `subject` must end within `timeout_seconds`."""
        self._operation = (subject, Deadline.after(timeout_seconds, self._clock))

    def disarm(self) -> None:
        """Declare that the operation has ended."""
        self._operation = None

    def get_stalled_subject(self) -> object | None:
        """Return the subject of the operation that has timed out, if there is one."""
        operation = self._operation
        if operation is None:
            return None
        subject, deadline = operation
        return subject if deadline.has_expired else None


@dataclass(frozen=True)
class _WatchedCall[Item]:
    item: Item
    watchdog: Watchdog


def map_with_watchdog[Item, Result](
    function: Callable[[Item, Watchdog], Result],
    items: Iterable[Item],
    on_stall: Callable[[object], None],
    deadline: Deadline = NO_DEADLINE,
    *,
    min_worker_count: int = 1,
) -> Iterator[Result]:
    """Yield `function(item, watchdog)` for each item as it completes, computed on every CPU.

    When a call's watchdog times out, its thread is abandoned and replaced, and the item runs again. Before that,
    `on_stall` receives the stalled subject. It must raise, or make the next attempt skip that subject. Timeouts are
    measured on the clock of `deadline`. `min_worker_count` is for calls that mostly wait.
    """
    queued_items = deque(items)
    pool, max_pending_count = _create_pool(len(queued_items), min_worker_count)
    pending: dict[Future[Result], _WatchedCall[Item]] = {}
    try:
        while queued_items or pending:
            while queued_items and len(pending) < max_pending_count:
                call = _WatchedCall(queued_items.popleft(), Watchdog(deadline.clock))
                pending[pool.submit(function, call.item, call.watchdog)] = call
            poll_deadline = deadline.with_timeout(_WATCHDOG_POLL_SECONDS)
            if not wait(pending, poll_deadline.timeout, FIRST_COMPLETED).done:
                deadline.check()
            for future, call in list(pending.items()):
                if future.done():
                    del pending[future]
                    yield future.result()
                elif (subject := call.watchdog.get_stalled_subject()) is not None:
                    on_stall(subject)
                    del pending[future]
                    queued_items.appendleft(call.item)
                    pool.add_worker()
    finally:
        for future in pending:
            future.cancel()
        pool.shutdown()
