"""Reusable shared memory for batches. Each block is a segment of its own, so keeping labels doesn't keep images.

A worker makes a block, fills it and lends it to the training process, where a *lease* lives as long as any view of
it. Once that is found dead, the block waits there, to be handed back with a later task, or freed if memory is short.

A block that waits to be reused is memory that torch wouldn't take. So large batches reuse theirs only while they come
so fast that fresh pages would be much of their cost. Otherwise a block is given away, and goes with its last view.

A worker never waits for a block: if none is free it makes another. Either side may forget a block, and tells the other.
A forgotten block's memory goes with its last mapping, so a batch outlives its worker and its loader.
"""

import itertools
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from flatload import _torch
from flatload._lifetime import WeakKeys
from flatload.loader.transport.layout import CPU, LARGE
from flatload.memory.segment import Segment, SegmentMapping, array_interface, round_up

_MOST_NEW = 200  # The most blocks that wait to be sent, since each holds a descriptor.
# The most blocks whose descriptors stay open. After sending, a descriptor only lets outside tools see the size.
_MOST_OPEN = 128
_UNUSED_BATCHES = 8
_IDLE_BATCHES = 8
_ALWAYS_REUSED = 2 << 20  # The size of a batch.
_REUSED_BYTES_A_SECOND = 300 << 20  # A third of the rate at which a virtual machine supplies and frees pages.
# Linux allows a process 65,530 mappings. Batches that are kept beyond this number are copied to the heap.
_MOST_LEASES = 16384

Bytes = npt.NDArray[np.uint8]


class _BlockView:
    """Exposes the first `size` bytes of a mapping to numpy, and lives as long as any array over them."""

    def __init__(self, mapping: SegmentMapping, size: int) -> None:
        self.mapping = mapping
        self.__array_interface__ = array_interface(mapping.address, size)


@dataclass(eq=False, slots=True)
class SharedBlock:
    number: int
    segment: Segment
    mapping: SegmentMapping
    used_in: int
    view: "weakref.ref[_BlockView] | None" = None
    """The owner of the worker's own tensors over this block, which its dataset or collate function may keep."""
    storage: int = 0
    """The identity of the storage that `allocate` has put over it."""
    sent: bool = False

    def is_viewed(self) -> bool:
        return self.view is not None and self.view() is not None


class BlockPool:
    """The blocks that one worker owns."""

    def __init__(self) -> None:
        self._not_lent: dict[int, SharedBlock] = {}
        """The blocks that are not lent out, by address."""
        self._lent: dict[int, SharedBlock] = {}
        self._numbers = itertools.count()
        self._thread = threading.get_ident()
        self._batch = 0
        self._unsent = 0
        self._forgotten: list[int] = []
        self._just_lent: list[SharedBlock] = []
        self._last_sent = time.monotonic()

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return an empty tensor. A large one is placed in a block, so that it can be sent without a copy."""
        size = math.prod(shape) * dtype.itemsize
        # The dataset's own threads may collate too, and the pool has no lock.
        memory = self.take(size) if size >= LARGE and threading.get_ident() == self._thread else None
        if memory is None:
            return torch.empty(shape, dtype=dtype, device=CPU)
        storage = torch.from_numpy(memory).untyped_storage()
        self._not_lent[storage.data_ptr()].storage = _torch.storage_identity(storage)
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage).resize_(shape)

    def has_allocated(self, storage: torch.UntypedStorage) -> bool:
        """Whether `allocate` made this very storage, which torch too would have made in shared memory.

        Only such a storage is sent in place. torch copies an array or another storage over the same memory, so the
        consumer's writes must not reach those.
        """
        block = self._not_lent.get(storage.data_ptr())
        return block is not None and block.storage == _torch.storage_identity(storage)

    def take(self, size: int) -> Bytes | None:
        """Return block memory, reserved while any view of it lives, or None if too many blocks are still unsent."""
        free = [block for block in self._not_lent.values() if not block.is_viewed()]
        fitting = [block for block in free if size <= block.mapping.size <= round_up(size * 7 // 4)]
        if fitting:
            block = min(fitting, key=lambda block: block.mapping.size)
        elif self._unsent >= _MOST_NEW:
            return None
        else:
            # A free block that is slightly too small shows that shapes vary, so replace it with a roomier one.
            near = next((block for block in free if size // 2 < block.mapping.size < size), None)
            if near:
                self._forget(near)
            segment = Segment.create("batch", round_up(size * 5 // 4 if near else size))
            block = SharedBlock(next(self._numbers), segment, segment.map(), self._batch)
            self._not_lent[block.mapping.address] = block
            self._unsent += 1
        view = _BlockView(block.mapping, size)
        block.view, block.used_in, block.storage = weakref.ref(view), self._batch, 0
        return np.asarray(view)

    def lend(self, address: int, new: dict[int, Segment]) -> int:
        """Lend the block at an address, and return its number. One that was never sent is added to `new`."""
        block = self._not_lent.pop(address)
        self._lent[block.number] = block
        self._just_lent.append(block)
        if not block.sent:
            block.sent = True
            self._unsent -= 1
            new[block.number] = block.segment
        return block.number

    def take_back(self, returned: list[int], forgotten: list[int]) -> None:
        for number in returned:
            block = self._lent.pop(number)
            block.used_in = self._batch
            self._not_lent[block.mapping.address] = block
        for number in forgotten:
            del self._lent[number]

    def settle(self) -> tuple[list[int], list[int]]:
        """Before a reply: return the blocks that are forgotten, and those of its own that the dataset still holds."""
        blocks, self._just_lent, kept = self._just_lent, [], []
        now = time.monotonic()
        seconds, self._last_sent = now - self._last_sent, now
        if blocks:
            kept = [block.number for block in blocks if block.is_viewed()]
            if _ALWAYS_REUSED < sum(block.mapping.size for block in blocks) < seconds * _REUSED_BYTES_A_SECOND:
                self._forgotten += [self._lent.pop(block.number).number for block in blocks]
        forgotten, self._forgotten = self._forgotten, []
        return forgotten, kept

    def scratch_bytes(self) -> int:
        """Return the size of the blocks that collating used for temporaries, and that were never sent."""
        return sum(block.mapping.size for block in self._not_lent.values() if not block.sent)

    def end_batch(self, new: Iterable[Segment], patience: int) -> None:
        """Finish a batch, and free the blocks that have been unused for `_UNUSED_BATCHES + patience` batches."""
        if len(self._lent) > _MOST_OPEN:
            for segment in new:
                segment.close()
        self._batch += 1
        if not self._not_lent:
            return
        for block in [b for b in self._not_lent.values() if self._batch - b.used_in > _UNUSED_BATCHES + patience]:
            self._forget(block)

    def _forget(self, block: SharedBlock) -> None:
        del self._not_lent[block.mapping.address]
        block.segment.close()
        if block.sent:
            self._forgotten.append(block.number)
        else:
            self._unsent -= 1


_leases = WeakKeys[None]()
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class BorrowedBlocks:
    """The blocks that one worker has lent. No Python code runs when a lease dies: the next call finds that it has."""

    def __init__(self) -> None:
        self.kept: set[int] = set()
        """The numbers of the blocks that the worker also has views of."""
        self._mappings: dict[int, SegmentMapping] = {}
        self._leased: dict[weakref.ref[_BlockView], tuple[int, int]] = {}
        """For each lease: its block's number and size."""
        self._ended: deque[weakref.ref[_BlockView]] = deque()
        self._expected_back: dict[int, int] = {}
        """The leased blocks that are to be reused, oldest first: each one's number, and the forks before its lease."""
        self._idle: deque[tuple[int, SegmentMapping]] = deque()
        self._forgotten: deque[int] = deque()
        self._most_blocks = _IDLE_BATCHES
        self._recent_peak = 0

    def add(self, number: int, segment: Segment) -> None:
        self._mappings[number] = segment.map()
        segment.close()

    def lease(self, number: int, size: int) -> Bytes:
        mapping = self._mappings[number]
        lease = _BlockView(mapping, size)
        _leases.add(lease)
        self._leased[weakref.ref(lease, self._ended.append)] = number, mapping.size
        self._expected_back[number] = _forks
        return np.array(lease) if len(_leases) > _MOST_LEASES else np.asarray(lease)

    def expect(self, blocks_per_batch: int) -> None:
        self._most_blocks = _IDLE_BATCHES * max(blocks_per_batch, 1)

    def _collect(self) -> None:
        """Take back the blocks whose leases have died."""
        while self._ended:
            number, _ = self._leased.pop(self._ended.popleft(), (-1, 0))
            if (forks := self._expected_back.pop(number, None)) is None:
                continue
            # A process that was forked during the lease may hold views too, and then the block can't be reused.
            if forks == _forks and len(self._idle) < self._most_blocks:
                self._idle.append((number, self._mappings[number]))
            else:
                self._forget(number, wipe=forks == _forks)

    def _give_away(self) -> None:
        """While the consumer keeps more and more, give it the oldest blocks for good, to be freed as it drops them."""
        held = len(self._leased)
        while held > self._recent_peak and len(self._expected_back) > self._most_blocks:
            del self._expected_back[oldest := next(iter(self._expected_back))]
            self._forget(oldest, wipe=False)
        if not self._recent_peak // 2 < held < self._recent_peak:
            self._recent_peak = held

    def _forget(self, number: int, *, wipe: bool) -> None:
        mapping = self._mappings.pop(number, None)
        if mapping and wipe and number not in self.kept:
            mapping.discard()
        self.kept.discard(number)
        self._forgotten.append(number)

    def hand_back(self, size: int) -> tuple[list[int], list[int]]:
        """Return the numbers of idle blocks for a batch of about this size, and of those the worker should forget."""
        self._collect()
        self._give_away()
        returned = []
        while size > 0 and self._idle:
            number, mapping = self._idle.popleft()
            returned.append(number)
            self.kept.discard(number)
            size -= mapping.size
        return returned, [self._forgotten.popleft() for _ in range(len(self._forgotten))]

    def leased_bytes(self) -> int:
        return sum(size for lease, (_, size) in self._leased.copy().items() if lease() is not None)

    def idle_bytes(self) -> int:
        """It changes nothing, since `stats()` may be called from another thread or a signal handler."""
        ended = filter(None, map(self._leased.get, self._ended.copy()))
        waiting = sum(size for number, size in ended if number in self._expected_back)
        return waiting + sum(mapping.size for _, mapping in self._idle.copy())

    def free_idle(self) -> None:
        """Free the idle blocks now. The worker is told with its next task."""
        self._collect()
        while self._idle:
            self._forget(self._idle.popleft()[0], wipe=True)

    def forget(self, numbers: list[Any]) -> None:
        for number in numbers:
            self._mappings.pop(number, None)
            self._expected_back.pop(number, None)
            self.kept.discard(number)

    def close(self) -> None:
        self._mappings.clear()
        self._leased.clear()
        self._ended.clear()
        self._expected_back.clear()
        self._idle.clear()
