"""An object pickled once for other processes, together with the descriptors that it refers to.

Multiprocessing ties a pickle to the one process that is being started. A parcel can be opened by any number of them,
at any later time, and shows each the object as it was when it was wrapped.
"""

import io
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any

from flatload.memory.limits import allow_more_files
from flatload.memory.segment import Descriptor, Segment

_MANY_HANDLES = 128
_opening = threading.local()


@dataclass(frozen=True)
class _Enclosed:
    """Takes the place of multiprocessing's DupFd: names a descriptor by its position in the parcel."""

    position: int

    def detach(self) -> int:
        return os.dup(_opening.handles[self.position].fd)


class _Collector:
    """Poses as the process being started, which is what locks, queues and tensors hand their descriptors to."""

    DupFd = _Enclosed

    def __init__(self) -> None:
        self.handles: list[Descriptor] = []

    def duplicate_for_child(self, fd: int) -> int:
        # Both ends hold each descriptor twice, so a dataset of many tensors needs twice what it does under torch.
        if len(self.handles) == _MANY_HANDLES:
            allow_more_files()
        self.handles.append(Descriptor(os.dup(fd)))
        return len(self.handles) - 1


@dataclass(frozen=True)
class Parcel:
    """`handles` holds the enclosed descriptors, then the segment with the pickle."""

    handles: Sequence[Descriptor]

    @classmethod
    def wrap(cls, value: object, pickler: Callable[[io.BufferedWriter], pickle.Pickler] = ForkingPickler) -> "Parcel":
        body, collector = Segment.create("parcel"), _Collector()
        starting: Any = context.get_spawning_popen()
        poser: Any = collector
        context.set_spawning_popen(poser)
        try:
            with open(body.fd, "wb", closefd=False) as file:
                pickler(file).dump(value)
        finally:
            context.set_spawning_popen(starting)
        return cls([*collector.handles, body])

    def open(self, unpickler: Callable[[io.BufferedReader], pickle.Unpickler] = pickle.Unpickler) -> Any:
        outer = getattr(_opening, "handles", None)
        _opening.handles = self.handles
        try:
            return unpickler(io.BufferedReader(_Reader(self.handles[-1]))).load()
        finally:
            _opening.handles = outer


class _Reader(io.RawIOBase):
    """Reads at a position of its own, since all holders of a descriptor share its offset."""

    def __init__(self, segment: Descriptor) -> None:
        self._segment = segment
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._segment.fd, [buffer], self._position)
        self._position += count
        return count
