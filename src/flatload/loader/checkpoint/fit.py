"""Whether a saved state fits a loader, and what a resume from it can't promise."""

from collections.abc import Mapping
from typing import Any, TypedDict

from flatload._errors import BadValueError, warn
from flatload.distributed import ranks
from flatload.loader import callers
from flatload.loader.checkpoint.state import SavedState
from flatload.loader.sampling import plain_indices
from flatload.loader.sampling.indices import draws_only_at_first, regrouping, sharded_sampler
from flatload.loader.settings import LoaderSettings

_ELASTIC = ("num_workers", "prefetch_factor", "persistent_workers")
_SHARDING = "sampler's shuffle and drop_last"

Description = TypedDict(
    "Description",
    {
        "dataset kind": str,
        "num_workers": int,
        "worker_method": str,
        "batch_size": int | None,
        "num_replicas": int | None,
    },
)
"""The parts of `describe`'s result that are read, and not only compared."""


def describe(settings: LoaderSettings) -> dict[str, Any]:
    """Return the settings that must match for a saved position to apply to a loader."""
    spec = settings.spec
    sampler: Any = settings.index_sampler
    batcher, inner = (sampler, getattr(sampler, "sampler", None)) if spec.batched else (None, sampler)
    described: dict[str, Any] = {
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
        "seeding": settings.options.seeding,
    }
    if settings.options.seeded:
        described["in_order"] = settings.in_order
        described["use of a BatchSampler"] = regrouping(sampler) is not None
        if (sharded := sharded_sampler(sampler)) is not None:
            described[_SHARDING] = getattr(sharded, "shuffle", True), sharded.drop_last
    return described


def _number(value: Any) -> int | None:
    return value if type(value) is int else None


def is_sharded(described: Mapping[str, Any]) -> bool:
    """Whether the rest of an epoch can be dealt out anew, so that a state suits any rank."""
    return _SHARDING in described


def check(state: SavedState, settings: LoaderSettings) -> None:
    """Raise if the state doesn't fit, and warn if the resume will differ from an unbroken run."""
    saved, mine, is_seeded = state.loader, describe(settings), settings.options.seeded
    differing = [name for name, value in mine.items() if saved.get(name) != value]
    if "seeding" in differing:
        differing = ["seeding"]
    excused = list(_ELASTIC) if is_seeded else []
    if mine.get("use of a BatchSampler"):
        excused.append("batch_size")
    if "num_replicas" in differing and is_sharded(mine) and (settings.in_order or state.finished):
        excused.append("num_replicas")
    elif state.rank != ranks.rank():  # Ranks may hold shards of different lengths, with seeds of their own.
        excused += ["dataset length", "sampler seed"]
    if differing := [name for name in differing if name not in excused]:
        hint = ""
        if is_seeded and "num_replicas" in differing:
            hint = " The number of ranks can change only with ShuffleSampler or DistributedSampler, and in_order=True."
        elif (
            not is_seeded and not settings.spec.iterable and set(differing) <= {*_ELASTIC, "batch_size", "num_replicas"}
        ):
            hint = ' A state that was saved under seeding="sample" allows this.'
        raise misfit("; ".join(f"{name} was {saved.get(name)!r} and is {mine[name]!r}" for name in differing), hint)
    # torch's samplers hold the dataset only for its length. Another may yield its records.
    avoid = settings.spec.dataset if draws_only_at_first(settings.index_sampler) else None
    parts = [vars(part) for part in (state, state.seeded, *state.slots) if part]
    plain_indices.check(parts, {"sampler": settings.index_sampler}, avoid)
    _warn_of_limits(state, mine)


def misfit(differences: str, hint: str = "") -> BadValueError:
    return BadValueError(
        f"This state doesn't fit the loader: {differences}. Build the loader as it was when the state was saved, or "
        f"start the epoch afresh without loading it.{hint}"
    )


def _warn_of_limits(state: SavedState, mine: Mapping[str, Any]) -> None:
    saved = state.loader
    is_regrouped = any((mine[name] or 0) > (saved[name] or 0) for name in ("batch_size", "num_replicas"))
    if is_regrouped and not state.finished and any(caller.counts_steps for caller in callers.current.get()):
        warn(
            f"The loader is resuming with larger or more batches in each step, but the trainer still counts the "
            f"{state.delivered} steps that it had made, and ends the epoch at len(loader). So the last of this "
            f"epoch's samples are left out. To lose none, change those only at the end of an epoch."
        )
    whose = f"This state was saved by rank {state.rank}, and this is rank {ranks.rank()}."
    if is_sharded(saved) and mine["in_order"]:
        # With another number of ranks there is no unbroken run to differ from.
        if state.rank != ranks.rank() and mine["num_replicas"] == saved["num_replicas"] and not state.finished:
            warn(
                f"{whose} It goes on with this rank's own samples, but with that rank's base seed. So unless all ranks "
                f"were seeded alike, random augmentations differ from an unbroken run's."
            )
    elif state.rank != ranks.rank():
        warn(
            f"{whose} Only the position is restored, so random augmentations differ from an unbroken run's. For "
            f"those, save each rank's own state."
        )
    elif not state.finished and any(slot.count and not slot.resumable for slot in state.slots):
        warn_of_dropping(state.delivered)


def warn_of_dropping(batches: int) -> None:
    warn(
        f"The iterable dataset can't save its place, so its first {batches} batches are read again and dropped. Give "
        f"it state_dict() and load_state_dict() to resume at once."
    )
