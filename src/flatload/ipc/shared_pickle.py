"""An object pickled once for other processes, together with the descriptors that it refers to.

Multiprocessing ties a pickle to the one process that is being started. A shared pickle can be loaded by any
number of them, at any later time, and gives each the object as it was when it was dumped.
"""

import hashlib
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
from flatload.memory.segment import FileDescriptor, Segment

_MANY_DESCRIPTORS = 128
_opening = threading.local()


@dataclass(frozen=True)
class _EnclosedDescriptor:
    """Takes the place of multiprocessing's DupFd: names a descriptor by its position in the shared pickle."""

    position: int

    def detach(self) -> int:
        return os.dup(_opening.descriptors[self.position].fd)


class _DescriptorCollector:
    """Poses as the process being started, so that locks, queues and tensors hand their descriptors to it."""

    DupFd = _EnclosedDescriptor

    def __init__(self) -> None:
        self.descriptors: list[FileDescriptor] = []

    def duplicate_for_child(self, fd: int) -> int:
        # Both ends hold each descriptor twice, so a dataset of many tensors needs twice what it does under torch.
        if len(self.descriptors) == _MANY_DESCRIPTORS:
            allow_more_files()
        self.descriptors.append(FileDescriptor(os.dup(fd)))
        return len(self.descriptors) - 1


@dataclass(frozen=True, eq=False)
class SharedPickle:
    """`descriptors` holds those that the object refers to, and then the segment with the pickle."""

    descriptors: Sequence[FileDescriptor]

    @classmethod
    def dump(
        cls, value: object, pickler: Callable[[io.BufferedWriter], pickle.Pickler] = ForkingPickler
    ) -> "SharedPickle":
        body, collector = Segment.create("pickle"), _DescriptorCollector()
        starting: Any = context.get_spawning_popen()
        fake_popen: Any = collector
        context.set_spawning_popen(fake_popen)
        try:
            with open(body.fd, "wb", closefd=False) as file:
                pickler(file).dump(value)
        finally:
            context.set_spawning_popen(starting)
        return cls([*collector.descriptors, body])

    def digest(self) -> bytes:
        """It is the same for two pickles that have the same bytes and refer to the same files."""
        *files, body = self.descriptors
        digest = hashlib.file_digest(io.BufferedReader(_SegmentReader(body)), "sha256")
        digest.update(repr([(stat.st_dev, stat.st_ino) for stat in (os.fstat(file.fd) for file in files)]).encode())
        return digest.digest()

    def load(self, unpickler: Callable[[io.BufferedReader], pickle.Unpickler] = pickle.Unpickler) -> Any:
        outer = getattr(_opening, "descriptors", None)
        _opening.descriptors = self.descriptors
        try:
            return unpickler(io.BufferedReader(_SegmentReader(self.descriptors[-1]))).load()
        finally:
            _opening.descriptors = outer


class _SegmentReader(io.RawIOBase):
    """Reads at a position of its own, since all holders of a descriptor share its offset."""

    def __init__(self, segment: FileDescriptor) -> None:
        self._segment = segment
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._segment.fd, [buffer], self._position)
        self._position += count
        return count
