"""`Deadline`: the time by which some work must end."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from ._validation import check_seconds

type Clock = Callable[[], float]


class DeadlineExceeded(Exception):
    """A deadline has passed. This is not a TimeoutError, because that is an OSError, which file handling catches."""


@dataclass(frozen=True)
class Deadline:
    """A time on `clock`, in seconds. The default never expires; a test injects its own clock.

    >>> deadline = Deadline.after(60, clock=lambda: 1000.0)
    >>> deadline.remaining_seconds, deadline.with_share(0.25).remaining_seconds
    (60.0, 15.0)
    """

    end_time: float = math.inf
    clock: Clock = time.monotonic

    @classmethod
    def after(cls, seconds: float, clock: Clock = time.monotonic) -> Self:
        """Return the deadline that lies `seconds` from now."""
        return cls(clock() + seconds, clock)

    @classmethod
    def from_time_limit(cls, time_limit: float | None, minimum: float = 0.0) -> Self:
        """Validate a public function's `time_limit` argument, and return its deadline."""
        if time_limit is None:
            return cls()
        return cls.after(check_seconds("time_limit", time_limit, minimum))

    @property
    def is_finite(self) -> bool:
        return self.end_time < math.inf

    @property
    def remaining_seconds(self) -> float:
        """Seconds until the deadline; negative once it has passed."""
        return self.end_time - self.clock()

    @property
    def has_expired(self) -> bool:
        return self.remaining_seconds <= 0

    @property
    def timeout(self) -> float | None:
        """The remaining time as the `timeout` argument of a blocking call."""
        remaining_seconds = self.remaining_seconds
        if remaining_seconds >= threading.TIMEOUT_MAX:
            return None
        return max(0.0, remaining_seconds)

    def check(self) -> None:
        """Raise DeadlineExceeded if the deadline has passed."""
        if self.has_expired:
            raise DeadlineExceeded

    def with_reserve(self, seconds: float) -> Self:
        """Return the deadline that lies `seconds` before this one."""
        return replace(self, end_time=self.end_time - seconds)

    def with_timeout(self, seconds: float) -> Self:
        """Return the earlier of this deadline and `seconds` from now."""
        return replace(self, end_time=min(self.end_time, self.clock() + seconds))

    def with_share(self, share: float) -> Self:
        """Return the deadline at which `share` of the remaining time has passed."""
        return self.with_timeout(share * self.remaining_seconds)

    def compute_timeout(self, share: float, minimum: float, maximum: float) -> float:
        """Return the timeout of one step of the work: `share` of the remaining seconds, within the two bounds."""
        return min(max(share * self.remaining_seconds, minimum), maximum)

    def __reduce__(self) -> tuple[Any, ...]:
        # The monotonic clock has a different origin on each machine of a cluster, so pickle the wall-clock time.
        if self.clock is time.monotonic:
            return _create_from_wall_time, (time.time() + self.remaining_seconds,)
        return Deadline, (self.end_time, self.clock)


def _create_from_wall_time(wall_time: float) -> Deadline:
    return Deadline.after(wall_time - time.time())


NO_DEADLINE = Deadline()
