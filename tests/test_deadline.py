import math
import pickle
import time

import pytest

from kagglekit._deadline import NO_DEADLINE, Deadline, DeadlineExceeded


def test_deadline_follows_its_clock():
    times = [100.0]
    deadline = Deadline.after(10, clock=lambda: times[-1])
    deadline.check()
    times.append(112)
    assert (deadline.remaining_seconds, deadline.timeout, deadline.has_expired) == (-2, 0, True)
    with pytest.raises(DeadlineExceeded):
        deadline.check()


def test_derived_deadlines_are_never_later():
    deadline = Deadline(110, clock=lambda: 100)
    derived = [deadline.with_reserve(3), deadline.with_timeout(4), deadline.with_timeout(99), deadline.with_share(0.5)]
    assert [item.end_time for item in derived] == [107, 104, 110, 105]


@pytest.mark.parametrize(("end_time", "expected"), [(1, 2), (50, 5), (1e6, 30), (math.inf, 30)])
def test_compute_timeout_stays_within_its_bounds(end_time, expected):
    assert Deadline(end_time, clock=lambda: 0).compute_timeout(0.1, minimum=2, maximum=30) == expected


@pytest.mark.parametrize("time_limit", [None, 1e11, math.inf])
def test_timeout_is_none_where_a_blocking_call_would_overflow(time_limit):
    assert Deadline.from_time_limit(time_limit).timeout is None


def test_from_time_limit_names_the_parameter():
    with pytest.raises(ValueError, match=r"time_limit=5 must be .* at least 10"):
        Deadline.from_time_limit(5, minimum=10)


def test_pickle_keeps_the_wall_clock_end_time(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 0.0)
    content = pickle.dumps(Deadline.after(1e6))
    monkeypatch.setattr(time, "time", lambda: 4e5)
    assert pickle.loads(content).remaining_seconds == pytest.approx(6e5, rel=1e-3)
    assert not pickle.loads(pickle.dumps(NO_DEADLINE)).is_finite
