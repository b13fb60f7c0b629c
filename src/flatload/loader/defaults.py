"""What `install()` and the commands need before torch is imported, which this module must not do."""

import math
import numbers
from typing import Any

from flatload._errors import BadTypeError, BadValueError

CHOICES = {
    "worker_method": ("multiprocessing", "thread"),
    "seeding": ("worker", "sample"),
    "on_error": ("raise", "skip", "replace"),
}

installed: dict[str, Any] = {}
"""The options that `install()` was given."""


def check_limits(max_errors: Any, sample_timeout: Any) -> None:
    if isinstance(max_errors, bool) or not isinstance(max_errors, numbers.Integral):
        raise BadTypeError(f"max_errors must be a whole number, not {max_errors!r}.")
    if int(max_errors) < 0:
        raise BadValueError(f"max_errors must be 0 or more, not {max_errors}.")
    if sample_timeout is None:
        return
    if isinstance(sample_timeout, bool) or not isinstance(sample_timeout, numbers.Real):
        raise BadTypeError(f"sample_timeout must be a number of seconds or None, not {sample_timeout!r}.")
    if not 0 < float(sample_timeout) < math.inf:
        raise BadValueError(f"sample_timeout must be above 0 seconds, or None, not {sample_timeout}.")
