"""Saying once what is growing, when the machine runs short of memory."""

import os

from flatload._errors import warn
from flatload.loader.budget import policy
from flatload.memory.limits import Headroom
from flatload.memory.sizes import format_size
from flatload.memory.usage import anonymous_bytes

_MOST_READINGS = 256


class ShortageWatch:
    def __init__(self) -> None:
        self._readings: list[policy.MemoryReading] = []
        self._has_warned = False

    def look(self, now: float, memory: Headroom, in_workers: int) -> None:
        if self._has_warned:
            return
        self._readings.append(policy.MemoryReading(now, anonymous_bytes(os.getpid()), in_workers))
        # Thin out the older readings, so that a slow leak shows as well as a fast one.
        if len(self._readings) > _MOST_READINGS:
            del self._readings[1 : _MOST_READINGS // 2 : 2]
        if not policy.is_short(memory) or (found := policy.recent_growth(self._readings, memory.limit)) is None:
            return
        (part, rate), self._has_warned = found, True
        who = "the loader's workers are" if part == "workers" else "the training process is"
        remedy = (
            "flatload replaces workers as memory runs short; look for a cache or a leak in the dataset"
            if part == "workers"
            else "No loader can stop that: look for batches, losses or outputs that the training loop keeps"
        )
        warn(
            f"Only {format_size(memory.available)} of {format_size(memory.limit)} of memory is free, and {who} "
            f"growing by {format_size(rate * 60)} a minute. {remedy}."
        )
