"""Timing each call of a dataset's `__getitem__`, to find the slowest indices."""

import contextlib
import functools
import heapq
import numbers
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from flatload.doctor.probe.client import RecorderClient
from flatload.objects.walk import instance_dict

_SLOWEST = 5
_DEEPEST = 8
# Timing a call costs about half a microsecond, which is under 1% of this.
_LEAST_SAMPLE_SECONDS = 100e-6
_LEAST_BATCH_SECONDS = 0.004
_SECONDS_BETWEEN_NOTES = 0.5


@dataclass
class _Times:
    count: int = 0
    seconds: float = 0.0
    slowest: list[tuple[float, str]] = field(default_factory=list)
    """A heap."""


def _label(index: Any) -> str:
    if issubclass(type(index), numbers.Integral):
        return str(int(index))
    return repr(index)[:60] if type(index) is str else f"<{type(index).__name__}>"


def _timed(original: Callable[..., Any], times: _Times) -> Callable[..., Any]:
    @functools.wraps(original)
    def getitem(dataset: Any, *args: Any, **kwargs: Any) -> Any:
        started = monotonic()
        sample = original(dataset, *args, **kwargs)
        seconds = monotonic() - started
        times.count += 1
        times.seconds += seconds
        if args and len(times.slowest) < _SLOWEST:
            heapq.heappush(times.slowest, (seconds, _label(args[0])))
        elif args and seconds > times.slowest[0][0]:
            heapq.heapreplace(times.slowest, (seconds, _label(args[0])))
        return sample

    return getitem


def _may_hold_an_rng(function: types.FunctionType) -> bool:
    """flatload's workers seed an RNG by the path to it, which a wrapper would change if it led through the function."""
    if "flatload.loader.fetch" not in sys.modules:
        return False
    has_closure = bool(set(function.__code__.co_freevars) - {"__class__"})
    return has_closure or bool(function.__defaults__ or function.__kwdefaults__ or vars(function))


def _reading_class(dataset: Any) -> type | None:
    """Return the class whose `__getitem__` reads the samples, looking through Subset and other such wrappers."""
    for _ in range(_DEEPEST):
        kind = next((base for base in type(dataset).__mro__ if "__getitem__" in vars(base)), None)
        if kind is None or type(vars(kind)["__getitem__"]) is not types.FunctionType:
            return None
        if not str(kind.__module__).startswith(("torch.", "flatload.")):
            return None if _may_hold_an_rng(vars(kind)["__getitem__"]) else kind
        inner = instance_dict(dataset)
        parts = inner.get("datasets")
        dataset = parts[0] if type(parts) in (list, tuple) and parts else inner.get("dataset")
    return None


class SampleTimer:
    """Wraps the method only while samples are slow enough for the timing to cost nothing that shows."""

    def __init__(self, client: RecorderClient) -> None:
        self._client = client
        self._times = _Times()
        self._wrapped: tuple[type, Any, Any] | None = None
        self._before: tuple[float, int, int] | None = None
        self._samples_per_batch = 1.0
        self._note_due = 0.0

    def adjust(self, dataset: Any, batches: int) -> None:
        """Start or stop timing, given the number of batches so far, and tell the recorder what has been measured."""
        now, count = monotonic(), self._times.count
        before, self._before = self._before, (now, batches, count)
        is_slow = True
        if before and batches > before[1]:
            if self._wrapped:
                self._samples_per_batch = (count - before[2]) / (batches - before[1])
            each = (now - before[0]) / (batches - before[1])
            is_slow = each >= max(_LEAST_BATCH_SECONDS, self._samples_per_batch * _LEAST_SAMPLE_SECONDS)
        if not is_slow:
            self.stop()
        elif self._wrapped is None:
            with contextlib.suppress(TypeError, AttributeError):  # A metaclass may forbid changing the class.
                self._start(dataset)
        elif now >= self._note_due and count:
            self._note_due = now + _SECONDS_BETWEEN_NOTES
            self._client.send("samples", patience=0, dataset=self._wrapped[0].__name__, **vars(self._times))

    def _start(self, dataset: Any) -> None:
        if kind := _reading_class(dataset):
            original = vars(kind)["__getitem__"]
            timed = _timed(original, self._times)
            type.__setattr__(kind, "__getitem__", timed)
            self._wrapped = kind, original, timed

    def stop(self) -> None:
        if self._wrapped:
            (kind, original, timed), self._wrapped = self._wrapped, None
            if vars(kind).get("__getitem__") is timed:
                type.__setattr__(kind, "__getitem__", original)
