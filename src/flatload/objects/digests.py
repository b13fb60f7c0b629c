"""Cheap digests of batches and other values, one checksum for each field.

Equal values have equal digests in any process. Large values are sampled, so values that differ in only a few places may
have equal digests too. Saved states hold digests, so what is computed here can't change without a new format.

A tensor on a device counts as unreadable, since copying any of it to the host would wait for the device.
"""

import ctypes
import enum
import functools
import io
import itertools
import re
import zlib
from collections import deque
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from flatload._atoms import ATOMS
from flatload._signals import ordinary
from flatload.ipc.pickler import PROTOCOL, CompactPickler
from flatload.objects.walk import CODE, base_of, instance_dict

Digest = tuple[tuple[str, int], ...]
"""Each field's path within the value, such as `['image']`, and its checksum."""
UNREADABLE = "?"
"""Ends the path of a field whose content couldn't be read."""

_WHOLE_BYTES = 8192
_WHOLE_TEXT = 256
_ATOMS_SAMPLED = 64
_ITEMS_SAMPLED = 16
_LONGEST_ROW = 8
_MOST_KEYS = 128
_MOST_VISITS = 512
_DEEPEST = 8
_IDENTIFIER = re.compile(r"(?i)(?<![a-z])(id|idx|index|key|uid|uuid|path|file|filename)(?![a-z])")
_ARRAYS = (torch.Tensor, np.ndarray, np.generic)
# Multiples of the golden ratio cover an array evenly, and match no row length.
_PLACES = np.sort(np.arange(256) * 0.6180339887498949 % 1)


def digest(value: Any, *, into_objects: bool = True) -> Digest:
    """Without `into_objects`, instances of other classes count only by their type, and none of their code runs."""
    is_leaf = type(value) in ATOMS or type(value) is torch.Tensor
    leaves = [("", value)] if is_leaf else _leaves(value, into_objects)
    fields: dict[str, int] = {}
    for name, leaf in leaves:
        try:
            fields[name] = zlib.crc32(_bytes_of(leaf), fields.get(name, 0))
        except ordinary(Exception):  # A tensor may be of a kind that can't be read here.
            fields[name + UNREADABLE] = 0
    return tuple(fields.items())


class FieldTraits(NamedTuple):
    varies: bool
    """Its value isn't the same in all of the batch's samples."""
    rank: int
    """How likely it is to tell which sample this is, and not to be the result of an augmentation."""


def field_traits(batch: Any) -> dict[str, FieldTraits]:
    seen: dict[str, set[Digest]] = {}
    ranks: dict[str, int] = {}
    for name, leaf in _leaves(batch, True):
        is_dense = isinstance(leaf, np.ndarray) or (isinstance(leaf, torch.Tensor) and _is_dense(leaf))
        rows = list(leaf[:_ITEMS_SAMPLED]) if type(leaf) is list or (is_dense and leaf.ndim) else [leaf]
        seen.setdefault(name, set()).update(map(digest, rows))
        ranks[name] = _rank(name, rows[0] if rows else None)
    return {name: FieldTraits(len(seen[name]) > 1, rank) for name, rank in ranks.items()}


def _rank(name: str, value: Any) -> int:
    """Floats rank lowest, then arrays of integers such as pixels and tokens, then labels and text, and then ids."""
    if name.startswith("len("):
        return 0
    if _IDENTIFIER.search(name):
        return 3
    if isinstance(value, torch.Tensor):
        return 0 if value.is_floating_point() or value.is_complex() else 1 if value.numel() > 1 else 2
    if isinstance(value, np.ndarray | np.generic):
        return 0 if value.dtype.kind in "fc" else 1 if value.size > 1 else 2
    return 0 if type(value) in (float, complex) else 1 if type(value) in (bytes, bytearray) else 2


def _leaves(root: Any, into_objects: bool) -> list[tuple[str, Any]]:
    """Return the arrays, atoms and lists of atoms in a value. Those of one field in different rows share a path."""
    leaves: list[tuple[str, Any]] = []
    waiting = deque([("", root, 0)])
    for _ in range(_MOST_VISITS):
        if not waiting:
            break
        name, value, depth = waiting.popleft()
        kind = type(value)
        is_array = issubclass(kind, _ARRAYS) and not getattr(value.dtype, "hasobject", False)
        if kind in ATOMS or kind is bytearray or is_array:
            leaves.append((name, value))
        elif depth < _DEEPEST and issubclass(kind, list | tuple | deque | np.ndarray):
            length, items = _sample(value)
            kinds = set(map(type, items))
            if length <= _LONGEST_ROW and not (len(kinds) == 1 and _is_row(items[0])):
                waiting += [(f"{name}[{place}]", item, depth + 1) for place, item in enumerate(items)]
                continue
            if kinds <= ATOMS:
                leaves.append((name, items))
            else:
                waiting += [(f"{name}[*]", item, depth + 1) for item in _spread(items, _ITEMS_SAMPLED)]
            leaves.append((f"len({name})", length))
        elif depth < _DEEPEST and issubclass(kind, dict):
            items = list(itertools.islice(dict.items(value), _MOST_KEYS + 1))
            if len(items) <= _MOST_KEYS and all(type(key) in (str, int) for key, _ in items):
                waiting += [(f"{name}[{key!r}]", item, depth + 1) for key, item in items]
            else:
                items += list(itertools.islice(reversed(dict.items(value)), _MOST_KEYS))[::-1]
                waiting.append((name, [(dict.__len__(value), *item) for item in items], depth + 1))
        elif kind in (set, frozenset):  # Their order differs between processes.
            atoms = (item for item in value if type(item) in ATOMS) if len(value) <= _MOST_VISITS else [len(value)]
            leaves.append((name, sorted(map(ascii, atoms))))
        elif issubclass(kind, PurePath | enum.Enum):
            leaves.append((name, str(value) if isinstance(value, PurePath) else value._name_))
        elif not into_objects or issubclass(kind, CODE):
            leaves.append((name, kind.__name__))
        elif depth < _DEEPEST and _pickles_its_attributes(kind) and instance_dict(value):
            waiting.append((name, instance_dict(value), depth + 1))
        else:
            leaves.append(_pickled(name, value))
    return leaves


def _is_row(value: Any) -> bool:
    return type(value) not in ATOMS and not issubclass(type(value), _ARRAYS)


def _sample(value: Any) -> tuple[int, list[Any]]:
    """Return a sequence's length and some of its items. A shared list is read without making it copy them."""
    if isinstance(value, np.ndarray):
        return value.size, [value.item(place) for place in _spread(range(value.size), _ATOMS_SAMPLED)]
    base = base_of(value)
    length = base.__len__(value)
    if length <= _ATOMS_SAMPLED:
        return length, list(base.__iter__(value))
    return length, list(map(functools.partial(base.__getitem__, value), _spread(range(length), _ATOMS_SAMPLED)))


def _spread(items: Any, most: int) -> Any:
    """Return up to `most` evenly spaced items, with the first and the last among them."""
    last = len(items) - 1
    return items if last < most else [*items[: last : last // (most - 1) + 1], items[last]]


def _pickles_its_attributes(kind: Any) -> bool:
    return all(getattr(kind, hook) is getattr(object, hook) for hook in ("__reduce_ex__", "__reduce__", "__getstate__"))


def _require_on_host(value: Any) -> None:
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        raise TypeError("the tensor is on a device")


class _HostPickler(CompactPickler):
    def reducer_override(self, value: Any) -> Any:
        _require_on_host(value)
        return super().reducer_override(value)


def _pickled(name: str, value: Any) -> tuple[str, Any]:
    try:
        _HostPickler(file := io.BytesIO(), PROTOCOL).dump(value)
        return name, zlib.crc32(file.getvalue()).to_bytes(4)
    except ordinary(Exception):  # Without workers, a batch needn't be picklable.
        return name + UNREADABLE, None


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _tensor_bytes(tensor: torch.Tensor) -> bytes:
    """`numpy()` isn't used, since it would stop the user from resizing the tensor."""
    _require_on_host(tensor)
    if not _is_dense(tensor):
        if tensor.is_nested:
            return b"".join(map(_tensor_bytes, _spread(tensor.unbind(), _ITEMS_SAMPLED)))
        if tensor.is_quantized:
            return _tensor_bytes(tensor.int_repr())
        tensor = tensor.to_sparse().coalesce()
        return _tensor_bytes(tensor.indices()) + _tensor_bytes(tensor.values())
    shape = b""
    if tensor.nbytes > _WHOLE_BYTES:
        places = torch.from_numpy((_PLACES * tensor.numel()).astype(np.int64))
        shape, tensor = str(tuple(tensor.shape)).encode(), tensor.detach().take(places)
    if type(tensor) is not torch.Tensor or not tensor.is_contiguous() or tensor.is_complex():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return shape + ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if tensor.nbytes else b""


def _shortened(atom: Any) -> Any:
    if type(atom) in (str, bytes, bytearray) and len(atom) > _WHOLE_TEXT:
        return len(atom), atom[:: len(atom) // _WHOLE_TEXT | 1]
    return atom


def _bytes_of(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        return _tensor_bytes(leaf)
    if not isinstance(leaf, np.ndarray | np.generic):
        return ascii(list(map(_shortened, leaf)) if type(leaf) is list else _shortened(leaf)).encode()
    if leaf.nbytes <= _WHOLE_BYTES:
        return leaf.tobytes()
    return str(leaf.shape).encode() + np.asarray(leaf).flat[(_PLACES * leaf.size).astype(np.intp)].tobytes()
