"""The budget's policy, as plain functions on plain data. Sizes are in bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from flatload.memory.limits import Headroom

MIB = 1024 * 1024
# A worker needs some room to grow, or it would be replaced after every batch.
_LEAST_SLACK = 4 * MIB
# The consumer's current and previous batches. They are outside the budget, but it leaves room for them if it can.
_HELD_BATCHES = 2
PINNED_BATCHES = 2
"""The batches in torch's pinned allocator that count against the budget: the next, and the consumer's previous one."""
_SHORT = 0.3
_RESERVE = 0.1
_FASTEST_GROWTH = 8192 * MIB  # Bytes per second.


@dataclass(frozen=True)
class MemoryReading:
    """The private memory of the training process and of all its workers, at one time."""

    time: float
    main: int
    workers: int


@dataclass(frozen=True)
class WorkerMemory:
    baseline: int
    """Private memory at its first batch: what a replacement would need too."""
    current: int


@dataclass(frozen=True)
class MemoryLimits:
    window: int
    """How many batches may be under way or waiting."""
    per_worker: tuple[float, ...]
    """The private memory at which each worker is replaced."""
    spare: float
    """The bytes that idle blocks may take while they wait to be reused."""


def least_budget(batch: int, workers: Sequence[WorkerMemory]) -> int:
    return batch + sum(worker.baseline + _LEAST_SLACK for worker in workers)


def workers_within(budget: float, batch: int, workers: Sequence[WorkerMemory]) -> float:
    """How many workers like these fit, each with a batch of its own and room to settle."""
    return budget / (max(worker.baseline for worker in workers) * 1.25 + _LEAST_SLACK + batch)


def divide_budget(budget: int, batch: int, workers: Sequence[WorkerMemory], depth: int) -> MemoryLimits:
    """Split a budget. Prefetch shrinks first, down to one batch per worker, and workers may grow into the rest."""
    batch = max(batch, 1)

    def window_within(room: int, most: int) -> int:
        return max(1, min(room // batch - _HELD_BATCHES, most))

    room_at_first = budget - sum(worker.baseline + _LEAST_SLACK for worker in workers)
    floor = window_within(room_at_first, min(len(workers), depth))
    # A healthy worker settles a little above its baseline. Room for that takes priority over room for held batches.
    settling = min(room_at_first - floor * batch, sum(worker.baseline for worker in workers) // 2)
    slack = _LEAST_SLACK + max(room_at_first - (floor + _HELD_BATCHES) * batch, settling, 0) // len(workers)
    room = budget - sum(max(worker.current, worker.baseline) + _LEAST_SLACK for worker in workers)
    window = max(window_within(room, depth), floor)
    limits = tuple(float(worker.baseline + slack) for worker in workers)
    return MemoryLimits(window, limits, max(room - (window + _HELD_BATCHES) * batch, 0))


def is_short(memory: Headroom) -> bool:
    return memory.available < _SHORT * memory.limit


def is_near(memory: Headroom) -> bool:
    """Whether workers could use up what is free between two looks, so that they have to watch their own limits."""
    return is_short(memory) or memory.available < _FASTEST_GROWTH / 4


def seconds_until_next_look(memory: Headroom) -> float:
    """Return the soonest that memory could run short. Checking costs the training loop a millisecond."""
    return min(max((memory.available - _SHORT * memory.limit) / _FASTEST_GROWTH, 0.1), 1.0)


def fair_share(memory: Headroom, in_use: int, ranks: int) -> float:
    """Return the loader's current use plus its share of the free memory beyond a reserve, which may be negative."""
    return in_use + (memory.available - _RESERVE * memory.limit) / ranks


def automatic_budget(memory: Headroom, in_use: int, workers: Sequence[WorkerMemory], ranks: int) -> int:
    """Return the fair share, with a floor: where others have filled the machine, starving the loader saves little."""
    floor = sum(worker.baseline for worker in workers) + max(0.02 * memory.limit / ranks, 32 * MIB * len(workers))
    return int(max(fair_share(memory, in_use, ranks), floor))


def growth(readings: Sequence[MemoryReading], limit: int) -> tuple[str, float] | None:
    """Return the part that has been growing steadily, "main" or "workers", and its bytes per second."""
    if len(readings) < 5:
        return None
    first, middle, last = readings[0], readings[len(readings) // 2], readings[-1]
    part = max(("main", "workers"), key=lambda name: int(getattr(last, name) - getattr(first, name)))
    early, late = getattr(middle, part) - getattr(first, part), getattr(last, part) - getattr(middle, part)
    # One step up, or a warm-up that has levelled off, is not growth.
    if early + late < max(0.01 * limit, 32 * MIB) or min(early, late) < (early + late) / 5:
        return None
    return part, (early + late) / (last.time - first.time)


def recent_growth(readings: Sequence[MemoryReading], limit: int) -> tuple[str, float] | None:
    """Return `growth` over the shortest recent period that shows any."""
    stretches = (readings[-(5 << power) :] for power in range(len(readings).bit_length()))
    return next(filter(None, (growth(stretch, limit) for stretch in stretches)), None)


def suggest(needed: int) -> int:
    """Return a round budget to suggest, with a margin, since workers' needs vary between runs."""
    return math.ceil(needed * 1.3 / (16 * MIB)) * 16 * MIB
