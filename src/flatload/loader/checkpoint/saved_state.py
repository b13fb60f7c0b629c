"""A loader's saved state: its format, and whether it fits a loader. docs/resume.md describes the fields."""

from collections.abc import Mapping
from typing import Any

from flatload._errors import BadValueError, FlatloadError, warn
from flatload.distributed import ranks
from flatload.loader.checkpoint.sampler import ResumableSchedule
from flatload.loader.history import LoaderHistory
from flatload.loader.settings import LoaderSettings

FORMAT = 2
_POSITION = ("finished", "delivered", "base_seed", "schedule", "pending", "next_lane", "ended", "lanes")
_RANK = "rank "


def describe(settings: LoaderSettings) -> dict[str, Any]:
    """Return the settings that must match for a saved position to apply to a loader."""
    spec = settings.spec
    sampler: Any = settings.index_sampler
    batcher, inner = (sampler, getattr(sampler, "sampler", None)) if spec.batched else (None, sampler)
    return {
        "dataset kind": "iterable" if spec.iterable else "map-style",
        "dataset length": len(spec.dataset) if not spec.iterable and hasattr(spec.dataset, "__len__") else None,
        "batch_size": _number(getattr(batcher, "batch_size", None)),
        "drop_last": spec.drop_last,
        "sampler": None if inner is None else type(inner).__name__,
        "sampler seed": _number(getattr(inner, "seed", None)) if hasattr(inner, "num_replicas") else None,
        "num_replicas": _number(getattr(inner, "num_replicas", None)),
        "generator": settings.generator is not None,
        "num_workers": settings.num_workers,
        "worker_method": settings.options.worker_method,
        "persistent_workers": settings.persistent,
        "prefetch_factor": settings.prefetch_factor if settings.num_workers else None,
    }


def _number(value: Any) -> int | None:
    return value if type(value) is int else None


def before_first_epoch(settings: LoaderSettings) -> dict[str, Any]:
    schedule = ResumableSchedule(settings, LoaderHistory(), as_arrays=False).save()
    return dict(zip(_POSITION, (True, 0, None, schedule, [], 0, [], []), strict=True))


def wrap(content: dict[str, Any]) -> dict[str, Any]:
    """Return the state that users get.

    torch.distributed.checkpoint takes nested dicts and lists apart, needs the same keys when it loads, and keeps one
    rank's value of each. So the content is in a tuple, which it leaves whole, under a key of the rank's own.
    """
    summary = {name: content[name] for name in ("finished", "delivered")}
    return {"format": FORMAT, **summary, f"{_RANK}{content['rank']}": (content,)}


def unwrap(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a state of any format, in today's. It is this rank's, if the state has that."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise BadValueError("This is not the state of a flatload.DataLoader. Pass what its state_dict() returned.")
    if state["format"] not in (1, FORMAT):
        raise FlatloadError(
            f"This state has format {state['format']!r}, and this flatload reads formats up to {FORMAT}. "
            f"Upgrade flatload to load it."
        )
    content = state
    if state["format"] == FORMAT:
        keys = [key for key in state if isinstance(key, str) and key.startswith(_RANK)]
        mine = f"{_RANK}{ranks.rank()}"
        content = state[mine if mine in keys else keys[0]][0] if keys else {}
    if missing := [key for key in ("loader", "rank", *_POSITION) if key not in content]:
        raise BadValueError(f"This state has lost its {', '.join(missing)}. Pass all that state_dict() returned.")
    return dict(content) if state["format"] == FORMAT else _from_format_1(content)


def _from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 has no digests, so a restore from it has nothing to be checked against."""
    schedule = state["schedule"]
    unchecked: dict[str, Any] = {"origin": None, "end": None, "checks": [], "trials": [], "rngs": None}
    return {
        **{name: state[name] for name in ("loader", "rank", *_POSITION)},
        "schedule": {**schedule, **unchecked, "steps": schedule["drawn"] + schedule["exhausted"]},
        "lanes": list(map(_slot_from_format_1, state["lanes"])),
    }


def _slot_from_format_1(slot: dict[str, Any]) -> dict[str, Any]:
    snapshot = slot["snapshot"]
    is_origin = snapshot is None or not snapshot["begun"]
    places = {"snapshot": None, "origin": (0, snapshot)} if is_origin else {"origin": None}
    return {**slot, **places, "position": slot["count"], "restarts": [], "checks": []}


def check_fit(state: Mapping[str, Any], settings: LoaderSettings) -> None:
    saved, mine = state["loader"], describe(settings)
    # Ranks may hold shards of different lengths, with seeds of their own.
    excused = ("dataset length", "sampler seed") if state["rank"] != ranks.rank() else ()
    differences = [
        f"{name} was {saved.get(name)!r} and is {value!r}"
        for name, value in mine.items()
        if saved.get(name) != value and name not in excused
    ]
    if differences:
        raise BadValueError(
            f"This state doesn't fit the loader: {'; '.join(differences)}. Build the loader as it was when the state "
            f"was saved, or start the epoch afresh without loading it."
        )


def warn_of_limits(state: Mapping[str, Any]) -> None:
    if state["rank"] != ranks.rank():
        warn(
            f"This state was saved by rank {state['rank']}, and this is rank {ranks.rank()}. Only the position is "
            f"restored, so random augmentations differ from an unbroken run's. For those, save each rank's own state."
        )
    elif not state["finished"] and any(slot["count"] and not slot["resumable"] for slot in state["lanes"]):
        warn(
            f"The iterable dataset can't save its place, so its first {state['delivered']} batches are read again and "
            f"dropped. Give it state_dict() and load_state_dict() to resume at once."
        )
