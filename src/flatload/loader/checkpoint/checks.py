"""Comparing the batches that a restore makes again with digests of the first ones, and saying what differs."""

import time
import traceback
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from flatload._errors import FlatloadError, printable
from flatload.loader.fetch.fetcher import ENDED
from flatload.loader.settings import Lasting
from flatload.objects.digests import UNREADABLE, Digest, FieldTraits, digest, field_traits

Checks = dict[int, Digest]
"""Digests by position. A worker's first batch has position 1."""

FIRST_CHECKS = 8
_LATEST_CHECKS = 64
_TIME_SHARE = 0.002
_END, _ERROR = "the end", "an error"


def digest_outcome(outcome: Any) -> Digest:
    """Return the digest of a batch, of ENDED, or of the exception that was raised in place of a batch."""
    if outcome is ENDED:
        return ((_END, 0),)
    if isinstance(outcome, BaseException):
        return ((_ERROR, zlib.crc32(type(outcome).__name__.encode())),)
    return digest(outcome)


class SparingDigests:
    """Takes the digests of as many batches as a small share of the time allows."""

    def __init__(self) -> None:
        self._due = 0.0

    def digest(self, outcome: Any) -> Digest | None:
        if (started := time.monotonic()) < self._due:
            return None
        digest = digest_outcome(outcome)
        self._due = started + (time.monotonic() - started) / _TIME_SHARE
        return digest


def has_batches(checks: Checks) -> bool:
    return any(value != digest_outcome(ENDED) for value in checks.values())


def checks_wanted(samples: int) -> int:
    """How many batches of this size a snapshot is checked against. A few samples may come out the same by chance."""
    return min(-(-32 // max(samples, 1)), FIRST_CHECKS)


def is_milestone(distance: int) -> bool:
    """Whether to keep a check this far into a replay, so that a long one that goes wrong stops early."""
    return distance > 0 and (distance <= FIRST_CHECKS or distance.bit_count() == 1)


def thinned(checks: Checks, position: int, starts: Iterable[int] = (0,)) -> Checks:
    """Return the checks that are worth keeping for replays from `starts` to `position` or beyond."""
    if len(checks) <= 2 * _LATEST_CHECKS:
        return dict(checks)
    starts = list(starts)
    return {
        place: value
        for place, value in list(checks.items())
        if place > position - _LATEST_CHECKS or any(is_milestone(place - start) for start in starts)
    }


@dataclass
class Comparison:
    """How the batches that were made again compare with the first ones."""

    made: Checks = field(default_factory=dict)
    differing: list[str] = field(default_factory=list)
    """The fields that differed in any batch."""
    error: str | None = None
    """An exception that the first reading didn't raise."""
    unsaved: list[str] = field(default_factory=list)
    """Attributes that the snapshot lacks, where there was no batch to check it against."""
    forgets: list[str] | None = None
    """If values depend on something that the snapshot lacks: the attributes that are known to be lacking."""
    _identifying: dict[str, set[int]] | None = None
    _traits: dict[str, FieldTraits] = field(default_factory=dict)

    def add(self, position: int, expected: Digest | None, outcome: Any) -> None:
        if expected is None:
            if isinstance(outcome, BaseException):
                self.note_error(outcome)
            return
        made = self.made[position] = digest_outcome(outcome)
        again = dict(made)
        # A field that is on a device now may have been read the first time.
        first = dict(
            (name + UNREADABLE, 0) if name + UNREADABLE in again and name not in again else (name, value)
            for name, value in expected
        )
        if made == expected and first.keys() & {_END, _ERROR}:
            return
        if isinstance(outcome, BaseException):
            self.note_error(outcome)
        names = (name for name in first | again if first.get(name) != again.get(name))
        self.differing += [name for name in names if name not in self.differing]
        if self._identifying is None:
            self._identifying, self._traits = {name: set() for name in first}, field_traits(outcome)
        for name, seen in list(self._identifying.items()):
            if name in self.differing or name not in first or first[name] in seen:
                del self._identifying[name]
            else:
                seen.add(first[name])

    def note_error(self, error: BaseException) -> None:
        self.error = self.error or "".join(traceback.format_exception(error))

    def fail(self, error: BaseException) -> None:
        """Record that the restore couldn't go on."""
        self.note_error(error)
        self.differing.append(_ERROR)
        self._identifying = {}

    def require_no_error(self, *, has_ended: bool) -> None:
        """Where there are no digests, an error that has cut a stream short still can't be right."""
        if self.error and has_ended:
            self.differing.append(_ERROR)

    @property
    def exact(self) -> bool:
        return not self.differing and self.forgets is None

    @property
    def hopeless(self) -> bool:
        """Whether no further batch could show that the samples are the same."""
        return bool(self.differing) and not self._candidates()

    def _rank(self, name: str) -> int:
        return self._traits[name].rank if name in self._traits else 0

    @property
    def differing_rank(self) -> int:
        return max(map(self._rank, self.differing), default=0)

    @property
    def is_blind(self) -> bool:
        """Whether batches were compared, but nothing in them could be read."""
        names = {name for made in self.made.values() for name, _ in made if not name.startswith("len(")} - {_END}
        return bool(names) and all(name.endswith(UNREADABLE) for name in names)

    @property
    def suggests_other_samples(self) -> bool:
        """Whether the difference is in an id, a label or the length, and not only in what may be noise."""
        return not self.same_samples and (self.differing_rank >= 2 or _END in self.differing)

    def _candidates(self) -> dict[str, set[int]]:
        # A seeded augmentation may be the same while the samples differ, so a field has to outrank all that differ.
        differing = self.differing_rank
        return {name: seen for name, seen in (self._identifying or {}).items() if self._rank(name) > differing}

    def identifying(self) -> list[str]:
        """The fields that show the samples to be the same: as they were in every batch, and never twice alike."""
        return [name for name, seen in self._candidates().items() if len(seen) > 1 or self._traits[name].varies]

    @property
    def same_samples(self) -> bool:
        return not self.differing or bool(self.identifying())


RESUMING = "The loader is resuming."
_SAVE_IT = "Save that in the dataset's state_dict() and load_state_dict()"


def conclude(
    comparison: Comparison,
    lasting: Lasting,
    event: str,
    *,
    iterable: bool,
    was_reread: bool,
    error: type[FlatloadError] = FlatloadError,
) -> None:
    """Raise if a restore would lose or repeat samples, and warn if it changes them. `event` is a sentence."""
    if comparison.unsaved:
        lasting.warn_once(
            "unchecked",
            f"{event} {printable(', '.join(comparison.unsaved[:3]))} could not be saved, so the coming epoch may "
            f"differ from an unbroken run's, or repeat an earlier one's samples. {_SAVE_IT}.",
        )
    if comparison.is_blind:
        lasting.warn_once(
            "unchecked",
            f"{event} All that its batches hold is on a device or can't be pickled, so they couldn't be checked, and "
            f"may differ from an unbroken run's. Add an id to each sample.",
        )
    if was_reread:
        lasting.warn_once(
            "reread",
            f"{event} The dataset's RNGs and state_dict() didn't reproduce its batches, so the epoch was read again "
            f"from its start, which is exact but slow. It keeps something more, such as a shuffle buffer or a counter. "
            f"{_SAVE_IT} to go on at once.",
        )
    if comparison.forgets is not None and not comparison.differing:
        lasting.warn_once(
            "inexact",
            f"{event} Values depend on something that can't be restored: {suspects(comparison.forgets)}. No sample is "
            f"lost or repeated, but values may differ from an unbroken run's. {_SAVE_IT}. Seed its RNGs, and create "
            f"them in __init__ or worker_init_fn.",
        )
    if not comparison.differing:
        return
    if comparison.error and (_ERROR in comparison.differing or iterable) and not comparison.identifying():
        raise error(
            f"{event} Reading up to where the loader had got raised an error. Nothing has been skipped: mend its "
            f"cause, and load the last saved state.\n\n{comparison.error}"
        )
    fields = _name(comparison.differing)
    if iterable and not comparison.same_samples:
        raise error(
            f"{event} When the iterable dataset was read again it gave other samples ({fields} differed), so going on "
            f"would lose some and repeat others. It may shuffle without a seed, take from a queue, or have been "
            f"changed. Seed its shuffles, or give it a state_dict() and load_state_dict() that include its buffers. If "
            f"only random augmentations differ, add an id to each sample to show that. To start the epoch afresh, load "
            f"{{}} in place of the state."
        )
    lasting.warn_once(
        "inexact",
        f"{event} The same samples were read again, but {fields} came out differently. None is lost or repeated, but "
        f"their values differ from an unbroken run's. Either the data has changed, or the dataset draws from an "
        f"unseeded RNG, or it keeps something such as a counter or a buffer. {_SAVE_IT}, and seed its RNGs.",
    )


def suspects(attributes: list[str]) -> str:
    if not attributes:
        return "an unseeded RNG, or something that the dataset keeps out of sight"
    return f"probably {printable(' or '.join(attributes[:3]))[:200]}, which is too large to save or isn't plain data"


def _name(fields: list[str]) -> str:
    names = [{_END: "the length", _ERROR: "an error", "": "the batch"}.get(name, f"batch{name}") for name in fields]
    names = [name for name in names if not name.startswith("batchlen(")] or ["the length"]
    return printable(", ".join(names[:3]))[:200] + (" and more" if len(names) > 3 else "")
