"""Automatic sharing under fork, where a worker inherits its dataset and copies records as it reads them."""

import os
from collections.abc import Container
from typing import Any

from flatload import _torch
from flatload._signals import suppress
from flatload.memory.pages import PAGE, Demand
from flatload.memory.segment import Segment
from flatload.memory.usage import anonymous_bytes
from flatload.objects.sizes import Exposure
from flatload.packing.discovery import LargeContainer
from flatload.sharing import collector, copy_on_read
from flatload.sharing.automatic import AutoShare, PlannedData, object_columns
from flatload.sharing.copy_on_read import Sample, SlotIndex
from flatload.sharing.plan import Choice, Means

Shares = dict[PlannedData, float]
"""A share of each container's records."""

# Indexing and hiding look at every record. That is repaid once about one record in this many has been read.
_RECORDS_PER_SAMPLE = 200
_LEAST_HIDDEN_BYTES = 8 << 20
_LEAST_SEARCHED_BYTES = 16 << 20
"""Holders outside the dataset are sought only to save this much, since going through the heap takes about 0.1 s."""
_QUICK_INDEX_BYTES = 2 << 20  # Building one takes about a tenth as long.
_LEAST_MIRRORED_BYTES = 64 << 20
_SURE_SHARE = 0.6
"""How much of a forecast saving is counted on. Records that are written to, kept or scanned save nothing."""
_STAKE = 0.01
"""The share of the process's memory that an index may lose in the first epoch, if later ones would repay it."""
_REASONS = {
    "holders": "its records, or parts of them, have other holders, which are unknown or would cost too much to track",
    "size": "its items are too large to copy at each read",
}


class ForkedShare(AutoShare):
    forked = True

    def __init__(self, root: Any, demand: Demand, losers: Container[str] = (), *, will_fork: bool) -> None:
        super().__init__(root, demand.workers, losers)
        items = max((one.items for one in self.planned), default=0)
        self._demand = demand
        is_read_widely = demand.persistent or demand.samples * _RECORDS_PER_SAMPLE >= items
        self._lending = [one for one in self.planned if one.choice.means is Means.COPY_ON_READ]
        self._index, self._index_bytes = SlotIndex(), 0
        self._hidden: list[collector.Hidden] = []
        self._mirrors: list[tuple[Any, Segment]] = []
        if self._lending:
            copy_on_read.use_tensor_layout(_torch.tensor_layout())
        if is_read_widely and will_fork:  # First, so that the search for holders has fewer objects to look at.
            large = (one.node.value for one in self.planned if one.exposure.size >= _LEAST_HIDDEN_BYTES)
            self._hidden = collector.hide_records([(one, object_columns(one)) for one in large])
        if is_read_widely and self._lending:
            self._index_slots()
        for one in self._lending:
            _try_records(one, self._index)
        self._lending = [one for one in self._lending if one.choice.means is Means.COPY_ON_READ]
        if will_fork:
            self._mirror_slots()

    def _choose(self, found: LargeContainer, exposed: Exposure) -> Choice:
        obstacle = copy_on_read.obstacle(found.container)
        return Choice(Means.NONE, obstacle) if obstacle else Choice(Means.COPY_ON_READ)

    def _index_slots(self) -> None:
        passed = left = {data: _passed_share(data, self._index) for data in self._lending}
        samples, nearby = list(map(_sample, self._lending)), [node.value for node in self._found.nodes.values()]
        holders = copy_on_read.find_holders(samples, nearby, everywhere=False)
        size = copy_on_read.size_of_index(holders)
        # Only an index can show whether those are all. One that is slow to build waits for the search.
        if size <= _QUICK_INDEX_BYTES or not self._is_worth_a_search(passed):
            left = self._try_index(holders, size, passed)
        if self._is_worth_a_search(left):
            holders = copy_on_read.find_holders(samples, nearby)
            if not set(map(id, holders)) <= set(map(id, self._index.holders)):
                self._try_index(holders, copy_on_read.size_of_index(holders), passed)

    def _is_worth_a_search(self, passed: Shares) -> bool:
        return self.workers * sum(share * data.exposure.size for data, share in passed.items()) >= _LEAST_SEARCHED_BYTES

    def _try_index(self, holders: tuple[Any, ...], size: int, passed: Shares) -> Shares:
        """Use an index of these holders if it pays. Returns what that leaves of the shares that are `passed`."""
        # At best, that is. Only the index can show if there are other holders.
        if holders and self._pays(holders, size, passed):
            index = copy_on_read.index_slots(holders, size)
            left = {data: _passed_share(data, index) for data in passed}
            if self._pays(holders, size, {data: passed[data] - left[data] for data in passed}):
                self._index, self._index_bytes = index, size
                return left
        return passed

    def _pays(self, holders: tuple[Any, ...], table: int, gains: Shares) -> bool:
        """Whether an index pays, if it lets these further shares of each container's records be copied on read."""
        saved = sum(gain * data.exposure.size for data, gain in gains.items())
        record = max(gain * data.exposure.size / data.items for data, gain in gains.items())
        slots = list(map(copy_on_read.size_of_slots, holders))

        def loss(demand: Demand) -> float:
            # Lending writes to a page of slots in each holder, where torch's worker writes to the record's own pages.
            cost = table + sum(size if self._is_mirrored(size) else demand.copied(size) for size in slots)
            return cost - _SURE_SHARE * demand.copied(max(saved, 0), PAGE + record)

        if not self._demand.persistent or loss(Demand(self.workers)) >= 0:
            return loss(self._demand) < 0
        return loss(self._demand) < _STAKE * anonymous_bytes(os.getpid())

    def _is_mirrored(self, size_of_slots: int) -> bool:
        """Whether workers give back the pages of a container's slots, which costs microseconds a read."""
        least = max(_LEAST_MIRRORED_BYTES, sum(data.exposure.size for data in self._lending) // 8)
        return self._demand.copied(size_of_slots) - size_of_slots > least

    def advice(self, data: PlannedData) -> str:
        if copy_on_read.IS_POSSIBLE and not copy_on_read.AVAILABLE and data.found:
            return f"Install a C compiler and Python's headers, and reinstall flatload. Or: {super().advice(data)}"
        return super().advice(data)

    def own_bytes(self) -> int:
        return self._index_bytes + sum(file.allocated for _, file in self._mirrors)

    def _mirror_slots(self) -> None:
        written = {id(one): one for one in (*self._index.holders, *(data.node.value for data in self._lending))}
        for container in written.values():
            if self._is_mirrored(copy_on_read.size_of_slots(container)):
                with suppress(OSError):  # Such as a limit on the size of files.
                    copy_on_read.save_slots(container, (file := Segment.create("slots")).fd)
                    self._mirrors.append((container, file))

    def install(self) -> bool:
        """In a forked worker: start to copy on read. Returns whether any container does."""
        if not self._lending:
            return False
        copy_on_read.use_index(self._index)
        for container, file in self._mirrors:
            copy_on_read.mirror_slots(container, file.fd)
        for data in self._lending:
            copy_on_read.start(data.node.value, data.exposure.size)
        return True


def _sample(data: PlannedData) -> Sample:
    return Sample.of(data.node.value, data.items, data.exposure.size)


def _passed_share(data: PlannedData, index: SlotIndex) -> float:
    """The share of a container's records of which any part would be passed by reference."""
    return len(copy_on_read.passed_by_reference(sample := _sample(data), index)[0]) / len(sample.positions)


def _try_records(data: PlannedData, index: SlotIndex) -> None:
    """Note what workers would still copy of a container, and the commonest cause."""
    passed, causes = copy_on_read.passed_by_reference(sample := _sample(data), index)
    data.uncovered = Exposure.of_items(passed, data.items * len(passed) // len(sample.positions)).size
    if (share := data.uncovered / max(data.exposure.size, 1)) >= 0.1:
        [(cause, _)] = causes.most_common(1)
        reason = _REASONS[cause] if isinstance(cause, str) else f"{cause.__name__} objects can't be copied on read"
        data.choice = Choice(Means.NONE if share > 0.9 else Means.COPY_ON_READ, reason)
