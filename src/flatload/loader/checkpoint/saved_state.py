"""A loader's saved state: its format, and whether it fits a loader. docs/resume.md describes the fields."""

from collections.abc import Mapping
from typing import Any

from flatload._errors import BadValueError, FlatloadError, is_called_from, warn
from flatload.distributed import ranks
from flatload.loader.checkpoint import damage
from flatload.loader.checkpoint.sampler import ResumableSchedule
from flatload.loader.history import LoaderHistory
from flatload.loader.sampling.indices import regrouping, sharded_sampler
from flatload.loader.settings import LoaderSettings

FORMAT = 2
_POSITION = ("finished", "delivered", "base_seed", "schedule", "pending", "next_lane", "ended", "lanes")
_ELASTIC = ("num_workers", "prefetch_factor", "persistent_workers")
_COUNTING_FRAMEWORKS = ("lightning.pytorch.", "pytorch_lightning.", "transformers.trainer")
_RANK = "rank "
_ANY_RANK = "any rank"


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
            described["sampler's shuffle and drop_last"] = getattr(sharded, "shuffle", True), sharded.drop_last
    return described


def _number(value: Any) -> int | None:
    return value if type(value) is int else None


def before_first_epoch(settings: LoaderSettings) -> dict[str, Any]:
    schedule = ResumableSchedule(settings, LoaderHistory(), as_arrays=False).save()
    return dict(zip(_POSITION, (True, 0, None, schedule, [], 0, [], []), strict=True))


def wrap(content: dict[str, Any]) -> dict[str, Any]:
    """Return the state that users get.

    torch.distributed.checkpoint takes nested dicts and lists apart, needs the same keys when it loads, and keeps one
    rank's value of each. So the content is in a tuple, which it leaves whole, under a key of the rank's own. Where a
    state suits any rank, it is there a second time for ranks that didn't exist when it was saved.
    """
    content = {**content, "checksum": damage.checksum(content)}
    summary = {name: content[name] for name in ("finished", "delivered")}
    keys = [f"{_RANK}{content['rank']}", *([_ANY_RANK] if _is_sharded(content["loader"]) else [])]
    return {"format": FORMAT, **summary, **dict.fromkeys(keys, (content,))}


def _is_sharded(described: Mapping[str, Any]) -> bool:
    return "sampler's shuffle and drop_last" in described


def unwrap(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a state of any format, in today's. It is this rank's, if the state has that."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise BadValueError("This is not the state of a flatload.DataLoader. Pass what its state_dict() returned.")
    if state["format"] not in (1, FORMAT):
        raise FlatloadError(
            f"This state has format {state['format']!r}, and this flatload reads formats up to {FORMAT}. "
            f"Upgrade flatload to load it."
        )
    content = dict(_own_content(state)) if state["format"] == FORMAT else _from_format_1(state)
    if _was_gathered_inline(content):
        content["lanes"] = [slot_at_origin(content["lanes"][0]["snapshot"])] * content["loader"]["num_workers"]
    damage.require_whole(content)
    return content


def _own_content(state: Mapping[str, Any]) -> Mapping[str, Any]:
    mine, keys = f"{_RANK}{ranks.rank()}", [key for key in state if isinstance(key, str) and key.startswith(_RANK)]
    key = mine if mine in keys or not keys else keys[0]
    shape = ({"loader": {"num_replicas": object}},)
    damage.require_shape(state, dict.fromkeys([key, *state.keys() & {_ANY_RANK}], shape))
    content: Mapping[str, Any] = state[key][0]
    # A new rank's own key isn't in the checkpoint, so torch.distributed.checkpoint leaves it as it was.
    if _ANY_RANK in state and state[_ANY_RANK][0]["loader"]["num_replicas"] != content["loader"]["num_replicas"]:
        content = state[_ANY_RANK][0]
    return content


def _was_gathered_inline(content: Mapping[str, Any]) -> bool:
    """Release 0.1 gathered arrays in the training process even with workers, and saved one slot with no RNGs."""
    match content:
        case {
            "loader": {"dataset kind": "map-style", "worker_method": "multiprocessing", "num_workers": int(workers)},
            "lanes": [{"snapshot": {"globals": None}}],
        }:
            return workers > 0 and "checksum" not in content
    return False


def slot_at_origin(snapshot: dict[str, Any]) -> dict[str, Any]:
    """Return the state of a worker slot that starts from a snapshot, and has read nothing since."""
    nothing: dict[str, Any] = {"indices": [], "restarts": [], "checks": [], "snapshot": None}
    return {"position": 0, "count": 0, "resumable": True, "origin": (0, snapshot), **nothing}


def _from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 has no digests, so a restore from it has nothing to be checked against."""
    slots = [{"snapshot": damage.or_none({"begun": bool}), "count": int}]
    known = {"schedule": {"drawn": int, "exhausted": bool}, "lanes": slots}
    damage.require_shape(state, dict.fromkeys(("loader", "rank", *_POSITION), object) | known)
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
    saved, mine = {"seeding": "worker", **state["loader"]}, describe(settings)
    differing = [name for name, value in mine.items() if saved.get(name) != value]
    if "seeding" in differing:
        differing = ["seeding"]
    excused = list(_ELASTIC) if settings.options.seeded else []
    if settings.options.seeded and regrouping(settings.index_sampler):
        excused.append("batch_size")
    if "num_replicas" in differing and _is_sharded(mine) and (settings.in_order or state["finished"]):
        excused.append("num_replicas")
    elif state["rank"] != ranks.rank():  # Ranks may hold shards of different lengths, with seeds of their own.
        excused += ["dataset length", "sampler seed"]
    if not (differing := [name for name in differing if name not in excused]):
        return
    differences = "; ".join(f"{name} was {saved.get(name)!r} and is {mine[name]!r}" for name in differing)
    is_elastic = saved["dataset kind"] == "map-style" and set(differing) <= {*_ELASTIC, "batch_size", "num_replicas"}
    hint = ' A state that was saved under seeding="sample" allows this.' if is_elastic else ""
    if settings.options.seeded and "num_replicas" in differing:
        hint = " The number of ranks can change only with ShuffleSampler or DistributedSampler, and in_order=True."
    elif settings.options.seeded:
        hint = ""
    raise misfit(differences, hint)


def misfit(differences: str, hint: str = "") -> BadValueError:
    return BadValueError(
        f"This state doesn't fit the loader: {differences}. Build the loader as it was when the state was saved, or "
        f"start the epoch afresh without loading it.{hint}"
    )


def warn_of_limits(state: Mapping[str, Any], settings: LoaderSettings) -> None:
    mine, saved = describe(settings), state["loader"]
    is_regrouped = any((mine[name] or 0) > (saved[name] or 0) for name in ("batch_size", "num_replicas"))
    if is_regrouped and not state["finished"] and is_called_from(_COUNTING_FRAMEWORKS):
        warn(
            f"The loader is resuming with larger or more batches in each step, but the trainer still counts the "
            f"{state['delivered']} steps that it had made, and ends the epoch at len(loader). So the last of this "
            f"epoch's samples are left out. To lose none, change those only at the end of an epoch."
        )
    whose = f"This state was saved by rank {state['rank']}, and this is rank {ranks.rank()}."
    if _is_sharded(state["loader"]) and settings.in_order:
        # With another number of ranks there is no unbroken run to differ from.
        is_same_job = sharded_sampler(settings.index_sampler).num_replicas == state["loader"]["num_replicas"]
        if state["rank"] != ranks.rank() and is_same_job and not state["finished"]:
            warn(
                f"{whose} It goes on with this rank's own samples, but with that rank's base seed. So unless all ranks "
                f"were seeded alike, random augmentations differ from an unbroken run's."
            )
    elif state["rank"] != ranks.rank():
        warn(
            f"{whose} Only the position is restored, so random augmentations differ from an unbroken run's. For "
            f"those, save each rank's own state."
        )
    elif not state["finished"] and any(slot["count"] and not slot["resumable"] for slot in state["lanes"]):
        warn_of_dropping(state["delivered"])


def warn_of_dropping(batches: int) -> None:
    warn(
        f"The iterable dataset can't save its place, so its first {batches} batches are read again and dropped. Give "
        f"it state_dict() and load_state_dict() to resume at once."
    )
