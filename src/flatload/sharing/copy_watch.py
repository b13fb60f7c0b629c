"""Telling, from the training process, how much workers have copied of each large thing that the dataset holds."""

import math
import os
from collections.abc import Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

from flatload.memory import pages
from flatload.memory.segment import Segment
from flatload.sharing.automatic import PlannedData

if TYPE_CHECKING:
    from flatload.packing.registry import ProxyRegistry

_LEAST_ADDRESSES = 4


def copied_after_fork(planned: Sequence[PlannedData], pids: Sequence[int], reads: int) -> dict[str, float]:
    """By path, from about `reads` pages that sampled objects lie in. The workers do nothing for it."""
    whole = sum(one.exposure.size for one in planned) or 1
    flags: dict[PlannedData, list[int]] = {one: [] for one in planned if one.exposure.addresses}
    for turn, pid in enumerate(pids):
        asked = []
        for one in flags:
            wanted = max(reads * one.exposure.size // whole, _LEAST_ADDRESSES)
            step = math.ceil(len(one.exposure.addresses) * len(pids) / wanted)
            asked.append(one.exposure.addresses[step * turn // len(pids) :: step])
        answers = iter(pages.page_flags(pid, chain.from_iterable(asked)) or ())
        for found, addresses in zip(flags.values(), asked, strict=True):
            found += islice(answers, len(addresses))
    # Each worker has its own copy of a page. One that is neither copied nor inherited lies in the mirror, once.
    return {
        one.path: one.exposure.size
        * sum(len(pids) if pages.are_copies(flag) else not pages.are_inherited(flag) for flag in found)
        / len(found)
        for one, found in flags.items()
        if found
    }


class Switches(NamedTuple):
    """Where workers that aren't forked note each packed container that they have had to make real."""

    ids: list[int]
    table: Segment
    """A byte for each worker and container."""

    def note(self, worker: int, registry: "ProxyRegistry") -> None:
        self.table.write(bytes(map(registry.is_real, self.ids)), worker * len(self.ids))

    def copied(self, planned: Sequence[PlannedData], workers: int) -> dict[str, float]:
        """By path. Each worker is sent a copy of what isn't packed."""
        table = os.pread(self.table.fd, workers * len(self.ids), 0)
        copies = {key: sum(table[place :: len(self.ids)]) for place, key in enumerate(self.ids)}
        return {one.path: one.exposure.size * copies.get(id(one.node.value), workers) for one in planned}
