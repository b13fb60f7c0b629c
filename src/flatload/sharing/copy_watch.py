"""Noticing, from the training process, that forked workers go on copying something that isn't shared."""

import time
from collections.abc import Sequence

from flatload._errors import printable
from flatload.memory import pages
from flatload.memory.sizes import format_size
from flatload.objects.sizes import Exposure
from flatload.sharing import copy_on_read
from flatload.sharing.automatic import AutoShare, PlannedData

WORTH_A_WARNING = 256 << 20
_SECONDS_BETWEEN_LOOKS = 1.0
_MOST_WATCHED = 8
# Workers that give pages back never have this many whole copies between them.
_BEYOND_THE_MIRROR = 2.0


class CopyWatch:
    """Asks the kernel about the pages of a few sampled objects, which costs the workers nothing."""

    def __init__(self, sharing: AutoShare | None, *, mirrored: bool) -> None:
        planned, workers = (sharing.planned, sharing.workers) if sharing else ([], 0)
        self._sharing = sharing
        exposed = [one for one in planned if one.choice.reason and _exposed(one).addresses]
        self._watched = sorted(exposed, key=_uncovered, reverse=True)[:_MOST_WATCHED]
        if workers * sum(map(_uncovered, self._watched)) <= WORTH_A_WARNING:
            self._watched = []
        self._least_share = _BEYOND_THE_MIRROR if mirrored else 0.0
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS * copy_on_read.AVAILABLE
        # Giving pages back begins only once the workers have each copied a good part.
        self._looks_needed, self._looks = 6 if mirrored else 2, 0

    def is_due(self) -> bool:
        return bool(self._watched) and time.monotonic() >= self._next_look

    def look(self, pids: Sequence[int]) -> str | None:
        """A warning, if the copies have been too large at several looks in a row."""
        if not copy_on_read.AVAILABLE:  # Then nothing is shared, so there is no need to wait and see.
            return self._warning(self._watched[0], "will copy up to", len(pids) * _uncovered(self._watched[0]))
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        shares = {one: sum(pages.copied_share(pid, _exposed(one).addresses) for pid in pids) for one in self._watched}
        copied = {one: share * _uncovered(one) for one, share in shares.items() if share > self._least_share}
        self._looks = self._looks + 1 if sum(copied.values()) > WORTH_A_WARNING else 0
        if self._looks < self._looks_needed:
            return None
        worst = max(copied, key=copied.__getitem__)
        return self._warning(worst, "have copied about", copied[worst])

    def _warning(self, worst: PlannedData, verb: str, size: float) -> str:
        assert self._sharing is not None
        self._watched = []
        return (
            f"The loader's workers {verb} {format_size(size)} of {printable(worst.path)} by "
            f"reading it, and can't give that back: {printable(worst.choice.reason)}. "
            f"{self._sharing.advice(worst)} print(loader.explain()) shows all that the dataset holds."
        )


def _exposed(planned: PlannedData) -> Exposure:
    return planned.uncovered or planned.exposure


def _uncovered(planned: PlannedData) -> int:
    return _exposed(planned).size
