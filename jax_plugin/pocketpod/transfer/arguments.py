"""Checks the uuids and the timeouts that users pass."""

import datetime
import math
import numbers
import operator
import time
from typing import Any

Timeout = float | datetime.timedelta | datetime.datetime | None

_MAX_SECONDS = 1e9


def uuid(value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"A uuid is an integer, not {value!r}.") from None
    if not 0 <= number < 1 << 64:
        raise ValueError(f"A uuid is from 0 to 2**64 - 1, and {number} is not.")
    return number


def seconds(timeout: Any) -> float | None:
    """Returns the seconds from now until the timeout, or zero if it has already passed."""
    if timeout is None:
        return None
    if isinstance(timeout, datetime.datetime):
        return min(max(timeout.timestamp() - time.time(), 0), _MAX_SECONDS)
    amount = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if not isinstance(amount, numbers.Real) or isinstance(amount, bool):
        raise TypeError(f"A timeout is seconds, a timedelta or a datetime, not {timeout!r}.")
    if math.isnan(amount):
        raise ValueError("The timeout is NaN.")
    return min(max(float(amount), 0), _MAX_SECONDS)
