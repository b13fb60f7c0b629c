"""All that is known of the states that earlier releases saved."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from flatload.loader.checkpoint.plain import damaged, parse
from flatload.loader.checkpoint.state import SavedState, SlotState


class _Schedule1(TypedDict):
    drawn: int
    exhausted: bool


class _Format1(TypedDict):
    schedule: _Schedule1
    lanes: list[SlotState]


def _from_format_1(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 has no digests and no origins, so a restore from it has nothing to be checked against."""
    schedule = parse(saved, _Format1)["schedule"]
    unchecked: dict[str, Any] = {"origin": None, "end": None, "checks": [], "trials": [], "rngs": None}
    schedule = {**schedule, **unchecked, "steps": schedule["drawn"] + schedule["exhausted"]}
    return {**saved, "schedule": schedule, "lanes": list(map(_slot_from_format_1, saved["lanes"]))}


def _slot_from_format_1(slot: dict[str, Any]) -> dict[str, Any]:
    snapshot = slot["snapshot"]
    is_origin = snapshot is None or not snapshot["begun"]
    places = {"snapshot": None, "origin": (0, snapshot)} if is_origin else {"origin": None}
    return {**slot, **places, "position": slot["count"], "restarts": [], "checks": []}


def content_of(saved: Mapping[str, Any], unwrap: Callable[[Mapping[str, Any]], Any]) -> Any:
    """Return a state's content, with today's keys. Format 2 only lacks the spot check and the snapshots' changes."""
    return _from_format_1(saved) if saved["format"] == 1 else unwrap(saved)


def from_before_checksums(state: SavedState, content: Mapping[str, Any], version: int) -> SavedState:
    """Finish a state of release 0.1 or earlier. Damage shows only where it has lost a part, or its counts disagree."""
    if version > 2:
        raise damaged("state has lost its checksum")
    state = dataclasses.replace(state, loader={"seeding": "worker", **state.loader})
    if state.base_seed is None and state.finished:  # It was saved before the first epoch.
        return state
    parse(state.base_seed, int, "its base seed")
    schedule, workers = state.schedule, state.loader["num_workers"]
    if len(schedule.marks) != min(schedule.steps + 1, 2):
        raise damaged("it has lost the RNG states that its sampler began with")
    # A task is also used up by a sampler's error, and by the end of a worker's stream.
    is_counted = schedule.steps == schedule.drawn + schedule.exhausted and not state.ended
    expected = schedule.drawn - state.delivered if is_counted else len(state.pending)
    if state.loader["seeding"] == "sample":
        if state.seeded is None:
            raise damaged("state has lost its seeded")
        expected = len(state.seeded.places)
    elif workers and state.loader["worker_method"] == "thread":
        _require_slots(content, 1, ())
    elif workers and _was_gathered_inline(state):
        state = dataclasses.replace(state, slots=[SlotState.at_origin(state.slots[0].snapshot)] * workers)
    else:
        _require_slots(content, max(workers, 1), ("position", "indices", "checks", "origin", "restarts")[: 4 + workers])
    if len(state.pending) != expected:
        raise damaged(f"{expected} batches were pending, but it lists {len(state.pending)}")
    return state


def _require_slots(content: Mapping[str, Any], count: int, keys: tuple[str, ...]) -> None:
    if len(content["lanes"]) != count or any(key not in slot for slot in content["lanes"] for key in keys):
        raise damaged("it has lost a part of its lanes")


def _was_gathered_inline(state: SavedState) -> bool:
    """Release 0.1 gathered arrays in the training process even with workers, and saved one slot with no RNGs."""
    snapshot = state.slots[0].snapshot if len(state.slots) == 1 else None
    return state.loader["dataset kind"] == "map-style" and snapshot is not None and snapshot["globals"] is None
