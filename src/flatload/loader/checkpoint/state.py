"""A loader's saved state, as the engine uses it. docs/resume.md describes the fields.

The annotations are what a loaded state is checked against. Snapshots stay dicts, in the form that `to_portable` gives.
"""

from dataclasses import dataclass, field
from typing import Any, TypedDict


class _NumpyRng(TypedDict):
    bit_generator: str
    state: dict[str, Any]
    has_gauss: int
    gauss: float


GlobalRngs = tuple[tuple[int, bytes, float | None], _NumpyRng, bytes]
SavedChecks = list[tuple[int, list[tuple[str, int]]]]
SpotCheck = tuple[Any, tuple[int, int] | None, list[tuple[str, int]]]
"""The indices of a batch that was delivered, its seed and its digest."""
_SeededRngLog = TypedDict("_SeededRngLog", {"seed": int})  # noqa: UP013
_RngLog = TypedDict("_RngLog", {"exact from": int, "states": list[list[tuple[int, Any, Any]]]})
_Attributes = TypedDict("_Attributes", {"changed": dict[Any, Any], "scalars": dict[Any, Any], "unsaved": list[str]})  # noqa: UP013


class _DatasetSnapshot(TypedDict):
    globals: GlobalRngs | None
    owned: dict[str, Any]
    begun: bool
    ended: bool
    dataset: Any
    iterator: Any


class _SamplerRngs(TypedDict):
    owned: dict[str, Any]
    epochs: dict[str, int]


class _Mark(_SamplerRngs):
    globals: GlobalRngs


class _SamplerSnapshot(_SamplerRngs):
    sampler: Any
    iterator: Any


class _SamplerOrigin(TypedDict):
    attributes: _Attributes
    sampler: Any


@dataclass(frozen=True)
class ScheduleState:
    """A sampler's pass."""

    steps: int
    """The number of draws that have been begun, including the one that found the end."""
    drawn: int
    exhausted: bool
    marks: list[_Mark]
    """The RNGs and epochs before `iter(sampler)`, and before the first index."""
    now: _SamplerSnapshot | None
    """None if Ctrl-C came after a later draw."""
    origin: _SamplerOrigin | None
    end: _Attributes | None
    checks: SavedChecks
    trials: list[tuple[int, _Mark]]
    rngs: _SeededRngLog | _RngLog | None


@dataclass(frozen=True)
class SlotState:
    """A worker slot, or the dataset of a loader that has no worker processes."""

    snapshot: _DatasetSnapshot | None
    count: int
    """The number of batches since the snapshot, or else since the origin."""
    resumable: bool
    position: int = 0
    origin: tuple[int, _DatasetSnapshot | None] | None = None
    indices: list[Any] = field(default_factory=list)
    checks: SavedChecks = field(default_factory=list)
    # Only a worker process has these.
    restarts: list[int] = field(default_factory=list)
    fatal: dict[int, list[int]] = field(default_factory=dict)
    took_from_queue: bool = False
    # Only a loader without workers has these.
    trials: list[tuple[Any, ...]] = field(default_factory=list)
    rngs: _RngLog | None = None
    interrupted: bool = False

    @classmethod
    def at_origin(cls, snapshot: Any) -> "SlotState":
        """Return the state of a slot that starts from a snapshot, and has read nothing since."""
        return cls(None, 0, True, origin=(0, snapshot))


@dataclass(frozen=True)
class SeededState:
    """What sample seeding saves in place of worker slots."""

    places: list[int]
    next_place: int
    carry: Any
    first_undelivered: int
    draw_size: int


@dataclass(frozen=True, kw_only=True)
class Position:
    """Where an epoch has got to."""

    finished: bool
    delivered: int
    base_seed: int | None
    """None before the first epoch."""
    schedule: ScheduleState
    pending: list[tuple[int, Any]]
    next_slot: int
    ended: list[int]
    slots: list[SlotState]
    seeded: SeededState | None = None
    spot_check: SpotCheck | None = None
    read_ahead: list[GlobalRngs] | None = None
    """The global RNGs, as each batch that a wrapper holds back had found them."""


@dataclass(frozen=True, kw_only=True)
class SavedState(Position):
    """A position, with what says whose it is."""

    loader: dict[str, Any]
    """The settings that must match."""
    rank: int
    dataset_rngs: dict[str, Any] | None = None
    dataset: Any = None
