"""Sending a dataset to processes that don't inherit it: packed containers as handles, large arrays as shared memory.

A process that writes to such an array gets its own copy of those pages, just as it would have its own array.
"""

import bisect
import enum
import functools
import mmap
import operator
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch

from flatload import _launchers, _torch
from flatload._atoms import ATOMS
from flatload.ipc.shared_pickle import SharedPickle
from flatload.memory import segment, usage
from flatload.memory.arena import Arena
from flatload.memory.segment import Segment
from flatload.objects.code import is_the_programs
from flatload.packing.pack import Originals, Pack, Place
from flatload.packing.registry import ContainerInfo, ProxyRegistry
from flatload.packing.slabs import SlabReducer

_LARGE_ARRAY = 8192
_COPIED_AT_ONCE = 1 << 24
_MOST_MAPPINGS = 16
_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")


class SharedBuffers(enum.Enum):
    """What travels as shared memory."""

    NOTHING = enum.auto()
    ARRAYS = enum.auto()
    """For workers. Tensors are shared as torch shares them, writes and all, since programs rely on that."""
    BUFFERS = enum.auto()
    """For ranks: arrays, tensors, and whatever else offers pickle its memory, such as Arrow's columns."""


@dataclass
class Packed:
    """What has been packed of a value, and where its pickle has come upon that."""

    pack: Pack
    containers: Mapping[int, ContainerInfo]
    common: list[Any]
    originals: Originals
    references: Counter[int] = field(default_factory=Counter)
    """How many there are to each container, by its id."""
    held: set[Place] = field(default_factory=set)
    """The places of the records and groups that something other than the packed containers holds."""


class _CommonObjects:
    """Unpickles as the registry's list of common objects, which fills before the dataset that may read records does."""

    def __init__(self, objects: list[Any]) -> None:
        self._objects = objects

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (ProxyRegistry, "common"), None, iter(self._objects)


class _RecordsReady:
    """Its place in a pickle is where the common objects are complete, so that records can be decoded."""


@dataclass(frozen=True)
class Parcel:
    """A value that is ready to be sent to any number of processes."""

    header: SharedPickle
    """The pack and the arrays, which the bodies refer to."""
    bodies: list[SharedPickle]
    """The value's pickles. Receivers take them in turn."""
    on_device: list[torch.Tensor]
    """These are pickled afresh for each process, as the parcel is, because CUDA counts a holder for each pickle."""
    kept: list[Any] = field(default_factory=list)
    """The storages that must live as long as the bodies do."""
    size: int = 0
    """The bytes of the pickles, and of the arrays that were copied."""

    def for_receiver(self, number: int) -> Self:
        return replace(self, bodies=[self.bodies[number % len(self.bodies)]])

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self.header, self.bodies, self.on_device)


def wrap(value: Any, large: SharedBuffers, receivers: int = 1, packed: Packed | None = None) -> Parcel:
    """Pickle `value` for `unwrap`, leaving out the containers that are `packed`.

    torch pickles a dataset once for each worker, and a `__getstate__` may rely on that, as to give each its own seed.
    So where pickling runs the program's own code, it is done for each receiver. Equal pickles are kept once.
    """
    placer, notes = _ArrayPlacer(large), _Notes(SlabReducer(moves=large is SharedBuffers.ARRAYS))
    kind = _StoragePickler if large is SharedBuffers.NOTHING else functools.partial(_TransferPickler, placer, packed)

    def dump() -> SharedPickle:
        placer.begin()
        return SharedPickle.dump(
            (packed and (_CommonObjects(packed.common), _RecordsReady), value), functools.partial(kind, notes)
        )

    bodies = [dump()]
    if receivers > 1 and any(map(_is_pickled_by_the_program, notes.kinds)):
        distinct = {bodies[0].digest(): bodies[0]}
        bodies += (distinct.setdefault(body.digest(), body) for body in (dump() for _ in range(receivers - 1)))
    # The arena has its final form only once the value has been pickled.
    contents = packed and (packed.pack, packed.containers, packed.held)
    header = contents, placer.arena, placer.segments, list(notes.tensors.used.values())
    size = placer.arena.size + sum(os.fstat(body.descriptors[-1].fd).st_size for body in set(bodies))
    return Parcel(SharedPickle.dump(header), bodies, notes.on_device, notes.kept, size)


def unwrap(parcel: Parcel, registry: ProxyRegistry | None = None) -> Any:
    """A parcel that has packed containers needs a registry for their proxies."""
    contents, arena, segments, _slabs = parcel.header.load()
    registry, held = registry or ProxyRegistry(), ()
    if contents:
        pack, containers, held = contents
        registry.open(pack, containers)
    unpickler = functools.partial(_TransferUnpickler, registry, held, parcel.on_device, arena, segments)
    return parcel.bodies[0].load(unpickler)[1]


def _is_pickled_by_the_program(kind: type) -> bool:
    hooks = (getattr(kind, name, None) for name in _PICKLE_HOOKS)
    return any(type(hook) is FunctionType and is_the_programs(hook.__module__) for hook in hooks)


@dataclass
class _Notes:
    """What pickling has met."""

    tensors: SlabReducer
    kinds: set[type] = field(default_factory=set)
    kept: list[Any] = field(default_factory=list)
    on_device: list[torch.Tensor] = field(default_factory=list)
    places: dict[int, int] = field(default_factory=dict)
    """Each of those tensors' place in the list, by its id."""


class _OnDevice:
    """Unpickles as the parcel's list of tensors on a device."""


class _StoragePickler(ForkingPickler):
    def __init__(self, notes: _Notes, file: Any, protocol: int | None = None) -> None:
        super().__init__(file, protocol)
        self._notes = notes

        def reduce(storage: torch.UntypedStorage) -> Any:
            return notes.tensors.reduce_storage(storage) or _torch.reduce_for_any_loads(storage, notes.kept)

        self.dispatch_table = {**self.dispatch_table, torch.UntypedStorage: reduce}

    def reducer_override(self, value: Any) -> Any:
        notes = self._notes
        notes.kinds.add(type(value))
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_cpu:
            return NotImplemented
        if (place := notes.places.setdefault(id(value), len(notes.on_device))) == len(notes.on_device):
            notes.on_device.append(value)
        return operator.getitem, (_OnDevice, place)


class _TransferPickler(_StoragePickler):
    """It sees all that the value holds outside its packed containers, and so every other holder of their records."""

    def __init__(self, placer: "_ArrayPlacer", packed: Packed | None, notes: _Notes, file: Any) -> None:
        super().__init__(notes, file, 5 if placer.large is SharedBuffers.BUFFERS else None)
        self._placer, self._packed = placer, packed
        self._sent_whole: set[Place] | None = set()
        """The records that common objects hold, which can't be decoded before those. None once that is over."""
        if packed:
            packed.references.clear()

    def persistent_id(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return None
        if value is ProxyRegistry:
            return "registry"
        if value is _RecordsReady:
            self._sent_whole = None
            return "ready"
        if packed := self._packed:
            if (key := id(value)) in packed.containers:
                packed.references[key] += 1
                return key
            if (place := packed.originals.find(value)) is not None:
                packed.held.add(place)
                if self._sent_whole is None:
                    return (place,)
                if place not in self._sent_whole:
                    self._sent_whole.add(place)
                    return place, value  # When the pickler comes to the second item, it saves that as usual.
        return self._placer.name(value) if type(value) in _PLACED else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            for dumps in _launchers.script_picklers:
                if (pickled := dumps(value)) is not None:
                    return pickle.loads, (pickled,)
        if type(value) is torch.Tensor and self._placer.large is SharedBuffers.ARRAYS:
            return self._notes.tensors.reduce_tensor(value) or super().reducer_override(value)
        return super().reducer_override(value)


class _TransferUnpickler(pickle.Unpickler):
    def __init__(
        self,
        registry: ProxyRegistry,
        held: Iterable[Place],
        on_device: list[torch.Tensor],
        arena: Arena,
        segments: list[Segment],
        file: Any,
    ) -> None:
        super().__init__(file)
        self._registry, self._arena, self._segments = registry, arena, segments
        self._held, self._on_device = held, on_device
        self._placed: dict[int, Any] = {}
        self._memories: dict[tuple[str | int | None, int], Any] = {}

    def find_class(self, module: str, name: str) -> Any:
        return self._on_device if (found := super().find_class(module, name)) is _OnDevice else found

    def persistent_load(self, name: Any) -> Any:
        if name == "registry":
            return self._registry
        if name == "ready":  # The dataset's `__setstate__` may change a record before its other holder is loaded.
            return list(map(self._registry.keep, self._held))
        if isinstance(name, int):
            return self._registry.proxy(name)
        if len(name) <= 2:
            return self._registry.keep(*name)
        number, kind, shape, dtype, strides, offset, source, layer = name
        where = source, layer
        if where not in self._memories:
            self._memories[where] = self._map(source)
        if number not in self._placed:
            self._placed[number] = _PLACED_AS[kind](np.ndarray(shape, dtype, self._memories[where], offset, strides))
        return self._placed[number]

    def _map(self, where: str | int | None) -> Any:
        if where is None:
            return self._arena.view(0, self._arena.size)
        return np.memmap(where, mode="c") if isinstance(where, str) else self._segments[where].map(private=True).array()


_PLACED = {np.ndarray: "array", np.memmap: "memmap", torch.UntypedStorage: "storage", pickle.PickleBuffer: "buffer"}
_PLACED_AS: dict[str, Any] = {
    "array": lambda array: array,
    "memmap": lambda array: array.view(np.memmap),
    "storage": lambda array: torch.from_numpy(array).untyped_storage(),
    "buffer": lambda array: array.data,
}


class _ArrayPlacer:
    """Finds each large array a place that the receiver can map: its file, the segment that it is in, or the arena."""

    def __init__(self, large: SharedBuffers) -> None:
        self.arena = Arena(copy_on_write=True)
        self.segments: list[Segment] = []
        self.large = large
        self._placed: dict[int, tuple[Any, Any]] = {}
        self._unchanged = functools.cache(lambda address: not usage.has_copied_pages(address))
        self._copies: dict[tuple[int, int], int] = {}
        """The offsets in the arena, by each array's number in its pickle and its size."""
        self._layers: defaultdict[Any, list[int]] = defaultdict(list)
        """The bounds of the ranges that arrays take, in order, for each mapping of each file or segment."""

    def begin(self) -> None:
        """Begin another pickle of the same value."""
        self._placed = {}
        self._layers.clear()

    def name(self, value: Any) -> Any:
        """The persistent id of an array, storage or buffer. None leaves it to pickle."""
        if id(value) not in self._placed:
            array = self._as_array(value)
            copied = self.large is SharedBuffers.BUFFERS or isinstance(value, np.ndarray)
            if array is None:
                return None
            place = self._in_layer(array, _in_file(array) or self._in_segment(array)) or (copied and self._copy(array))
            if not place:
                return None
            self._placed[id(value)] = value, (len(self._placed), _PLACED[type(value)], array.shape, array.dtype, *place)
        return self._placed[id(value)][1]

    def _as_array(self, value: Any) -> npt.NDArray[Any] | None:
        if isinstance(value, torch.UntypedStorage):
            # Small ones too, since torch would give each a file and a descriptor.
            if value.device.type != "cpu" or not value.nbytes() or value.is_shared():
                return None
            return torch.empty(0, dtype=torch.uint8, device="cpu").set_(value).numpy()
        array = value if isinstance(value, np.ndarray) else np.frombuffer(value.raw(), np.uint8)
        return array if array.nbytes >= _LARGE_ARRAY and not array.dtype.hasobject and array.dtype.kind != "T" else None

    def _in_layer(self, array: npt.NDArray[Any], place: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        """Pickle makes overlapping views independent, so a worker gets them in different mappings, up to a limit."""
        if place is None or self.large is not SharedBuffers.ARRAYS:
            return place and (*place, 0)
        reaches = [stride * (length - 1) for stride, length in zip(array.strides, array.shape, strict=True)]
        low = place[1] + sum(reach for reach in reaches if reach < 0)
        high = low + sum(map(abs, reaches)) + array.itemsize
        for layer in range(_MOST_MAPPINGS):
            bounds = self._layers[place[2], layer]
            if (at := bisect.bisect_right(bounds, low)) % 2 == 0 and bisect.bisect_left(bounds, high) <= at:
                bounds[at:at] = low, high
                return *place, layer
        return None

    def _in_segment(self, array: npt.NDArray[Any]) -> tuple[Any, ...] | None:
        """For what came from another rank, and goes on to this one's workers."""
        address = array.ctypes.data
        for mapping, source in segment.private_mappings.items():
            if 0 <= address - mapping.address < mapping.size and self._unchanged(mapping.address):
                if source not in self.segments:
                    self.segments.append(source)
                return array.strides, address - mapping.address, self.segments.index(source)
        return None

    def _copy(self, array: npt.NDArray[Any]) -> tuple[Any, ...]:
        """In the order that pickle would give it."""
        fortran = array.flags.f_contiguous and not array.flags.c_contiguous
        rows = np.atleast_1d(array.T if fortran else array)
        key = len(self._placed), rows.nbytes
        if key not in self._copies or not self._holds(self._copies[key], rows):
            self._copies[key] = self.arena.align()
            for piece in _pieces(rows):
                self.arena.append(piece.data)
        return array.strides if fortran else None, self._copies[key], None, 0

    def _holds(self, offset: int, rows: npt.NDArray[Any]) -> bool:
        for piece in _pieces(rows):
            if not np.array_equal(piece, self.arena.view(offset, offset := offset + len(piece))):
                return False
        return True


def _pieces(rows: npt.NDArray[Any]) -> Iterator[npt.NDArray[np.uint8]]:
    step = max(_COPIED_AT_ONCE * len(rows) // rows.nbytes, 1)
    for start in range(0, len(rows), step):
        yield np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8)


def _in_file(array: npt.NDArray[Any]) -> tuple[Any, ...] | None:
    """For a view of a file that has the array's current contents."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap) or root.mode == "c":
        return None
    if root.filename is None or not usage.exists(root.filename):
        return None
    return array.strides, root.offset + array.ctypes.data - root.ctypes.data, os.fspath(root.filename)
