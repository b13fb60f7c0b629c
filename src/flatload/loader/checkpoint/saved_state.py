"""The dict that users get from `state_dict()`, and the one place where it is parsed.

torch.distributed.checkpoint takes nested dicts and lists apart, needs the same keys when it loads, and keeps one rank's
value of each. So the content is in a tuple, which it leaves whole, under a key of the rank's own. Where a state suits
any rank, it is there a second time for ranks that didn't exist when it was saved.

The content carries a checksum of its plain data. That leaves out the user's own objects, and of a batch's indices it
covers only their number and the ends.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any, TypedDict

from flatload._errors import BadValueError, FlatloadError
from flatload._signals import ordinary
from flatload.distributed import ranks
from flatload.loader.checkpoint import fit, migrations
from flatload.loader.checkpoint.plain import damaged, parse, to_plain
from flatload.loader.checkpoint.state import SavedState

FORMAT = 3
_RANK = "rank "
_ANY_RANK = "any rank"
_SUMMED = ("loader", "rank", "finished", "delivered", "base_seed", "schedule", "pending", "next_lane", "ended", "lanes")
_SUMMED_IF_PRESENT = ("dataset rngs", "dataset", "seeded", "read ahead")


class _Content(TypedDict):
    loader: fit.Description


def dump(state: SavedState) -> dict[str, Any]:
    content = to_plain(state)
    content["schedule"], content["lanes"] = to_plain(state.schedule), list(map(to_plain, state.slots))
    content["seeded"] = state.seeded and to_plain(state.seeded)
    content = {key: value for key, value in content.items() if value is not None or key in _SUMMED}
    content["checksum"] = _checksum(content)
    keys = [f"{_RANK}{state.rank}", *([_ANY_RANK] if fit.is_sharded(state.loader) else [])]
    return {"format": FORMAT, "finished": state.finished, "delivered": state.delivered} | dict.fromkeys(
        keys, (content,)
    )


def load(saved: Mapping[str, Any]) -> SavedState:
    """Parse a state of any format, or raise if it is damaged. The result is this rank's, if the state has that."""
    if not isinstance(saved, Mapping) or "format" not in saved:
        raise BadValueError("This is not the state of a flatload.DataLoader. Pass what its state_dict() returned.")
    if saved["format"] not in range(1, FORMAT + 1):
        raise FlatloadError(
            f"This state has format {saved['format']!r}, and this flatload reads formats up to {FORMAT}. "
            f"Upgrade flatload to load it."
        )
    content = migrations.content_of(saved, _own_content)
    state: SavedState = parse(parse(content, _Content), SavedState)
    if "checksum" not in content:
        return migrations.from_before_checksums(state, content, saved["format"])
    if content["checksum"] != _checksum(content):
        raise damaged("its checksum shows that it has been changed since it was saved")
    return state


def _own_content(saved: Mapping[str, Any]) -> Any:
    mine, keys = f"{_RANK}{ranks.rank()}", [key for key in saved if isinstance(key, str) and key.startswith(_RANK)]
    key = mine if mine in keys or not keys else keys[0]
    if key not in saved:
        raise damaged(f"state has lost its {key}")
    own, shared = (
        parse(saved[name], tuple[_Content], f"state[{name!r}]")[0] if name in saved else None
        for name in (key, _ANY_RANK)
    )
    # A new rank's own key isn't in the checkpoint, so torch.distributed.checkpoint leaves it as it was.
    return shared if own and shared and shared["loader"]["num_replicas"] != own["loader"]["num_replicas"] else own


def _stand_in(value: Any) -> Any:
    """Other objects are the user's, and may rightly change as they are saved and loaded, as a tensor's device does."""
    return (zlib.crc32(value),) if type(value) is bytes else ()


_encode = json.JSONEncoder(default=_stand_in, check_circular=False, separators=(",", ":")).encode


def _text(value: Any) -> str:
    try:
        return _encode(value)
    except (TypeError, ordinary(ValueError)):  # It has a key that JSON doesn't allow, or an int too long to print.
        if isinstance(value, int):
            return hex(value)
        parts = value.items() if isinstance(value, dict) else value
        return f"[{','.join(map(_text, parts))}]"


def _ends(index: Any) -> Any:
    """The batches since a snapshot have most of a state's numbers. They are only read again, and that is checked."""
    return (len(index), index[:1], index[-1:]) if type(index) is list else index


def _checksum(content: Mapping[str, Any]) -> int:
    """Saved states hold this number, so how it is computed can't change without a new format."""
    slots = [
        {**slot, "indices": list(map(_ends, slot["indices"]))} if type(slot.get("indices")) is list else slot
        for slot in content["lanes"]
    ]
    parts = (slots if key == "lanes" else content.get(key) for key in _SUMMED + _SUMMED_IF_PRESENT)
    later = [content["spot check"]] if "spot check" in content else []
    return zlib.crc32(",".join(map(_text, (*parts, *later))).encode())
