"""What is known about a run, as plain data. Sizes are in bytes, and times in seconds since the recording began."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from flatload.doctor.stacks import Stack

Role = Literal["trainer", "worker", "other"]
Ending = Literal["exited", "stopped", "interrupted", "out-of-memory", "nearly-full", "gone", "left", "running"]
"""How a recording ended. With "left", the doctor stopped watching a job that is still running."""
Wait = (
    Literal["lock", "file lock", "pipe write", "pipe read", "child", "stopped"]  # These have no timeout.
    | Literal["running", "disk", "sleep", "timed lock", "other", "unknown"]
)

WHOLE_ROWS = "whole rows"
"""In place of a field's name: all of a batch's fields together."""

# The second is what torch raises when there is no room for a descriptor that a worker has sent.
OUT_OF_FILES = ("Too many open files", "received 0 items of ancdata")
_TITLES = {"trainer": "the training process", "worker": "worker", "other": "process"}


@dataclass(frozen=True)
class MemoryHolder:
    """A variable, attribute or item that holds notable memory. Large containers are estimated from samples."""

    path: str
    scope: str = ""
    """Where the path's first name lives, such as "main() in train.py". Empty for the loader's own arguments."""
    parent: int | None = None
    """The position of this holder's parent in the same snapshot."""
    identity: int = 0
    kind: str = ""
    owner: str = ""
    """The class of the object that has it as an attribute."""
    alias: str = ""
    """A global name for the same object."""
    length: int | None = None
    capacity: int | None = None
    """The most items that it will hold, for a deque or a cached function that has a limit."""
    item: str = ""
    """The kind of its newest item, or its own if it is no container."""
    library: str = ""
    """The installed package whose variable or attribute it is."""
    size: int = 0
    """Its own resident bytes, without those of its children."""
    total: int = 0
    """Its resident bytes with its children's. The fields below include children too, except the parts of `size`."""
    shared: int = 0
    """The part of `size` that is in shared memory."""
    buffers: int = 0
    """The part of `size` that is the data of large arrays and tensors."""
    reserved: int = 0
    """Bytes that are allocated, but not yet written to."""
    batches: int = 0
    """Bytes that a loader delivered."""
    graph_nodes: int = 0
    loaders: int = 0
    backing: int = 0
    """Bytes that it keeps alive as the data behind tensors and views."""
    viewed: int = 0
    """The bytes that those tensors and views cover."""
    descriptors: int = 0
    tensor_descriptors: int = 0
    """The part of `descriptors` that belongs to tensors in shared memory."""
    natives: int = 0
    """Objects whose memory Python can't see. `native` is the class of one, and of one of the `readers` if any."""
    readers: int = 0
    """The part of `natives` that is known to be large: figures, and open files that each have a cache."""
    native: str = ""
    fingerprint: int = 0

    @property
    def unused(self) -> int:
        """The bytes that its views keep alive but don't cover."""
        return max(self.backing - self.viewed, 0)


@dataclass(frozen=True)
class HeapSnapshot:
    time: float
    anonymous: int
    holdings: tuple[MemoryHolder, ...] = ()
    blocks: int = 0
    """How many small objects the interpreter has allocated."""
    kept: int = 0
    """The bytes of delivered batches that are still alive, whatever holds them."""
    idle_heap: int = 0
    """The bytes that have been freed, but that the C allocator still holds."""

    def total(self, measure: Callable[[MemoryHolder], int]) -> int:
        return sum(measure(holder) for holder in self.holdings if holder.parent is None)


@dataclass(frozen=True)
class UncollectedGarbage:
    """Unreachable objects that the garbage collector hasn't freed yet."""

    size: int
    types: tuple[str, ...]
    share: float = 1.0
    """Its share of the growth that no heap snapshot accounted for when it was found."""


@dataclass
class IteratorRecord:
    """One iterator over a loader, and its workers if it has any."""

    time: float
    trainer: int
    site: str
    """Where the loader was created."""
    engine: str = "torch"
    budget: int = 0
    """The explicit `memory_budget` of flatload's loader, if it has one."""
    workers: int = 0
    depth: int = 0
    start_method: str = ""
    pinned: bool = False
    iterable: bool = False
    partial: bool = False
    """Its sampler reads only a part of the dataset, as a rank's does."""
    private: int = 0
    """The training process's private memory, before these workers started."""
    holdings: tuple[MemoryHolder, ...] | None = None
    """The holders that the workers can reach, measured before they started. None if they are unknown."""
    batch_bytes: int = 0
    sampler: str = ""
    indices: int = 0
    index_bytes: int = 0


@dataclass
class Epoch:
    """One pass over a loader, as the training process saw it."""

    number: int
    time: float
    site: str
    dataset: int
    """The dataset's id. `name` is its class's."""
    name: str
    workers: int
    persistent: bool = False
    iterable: bool = False
    batch_size: int = 0
    rank: int = 0
    ranks: int = 1
    pids: list[int] = field(default_factory=list)
    """The processes that make its batches."""
    batches: int = 0
    first_wait: float = 0.0
    """The time spent in `iter()` and in waiting for the first batch."""
    later_seconds: float = 0.0
    """The time from the first batch to the latest."""
    trains: bool = False
    """`backward` was called between its batches."""
    may_train: bool = False
    """It began with gradients enabled, and doesn't read a map-style dataset in sequence."""
    shuffler: str = ""
    """The class of a sampler or dataset whose samples should follow `set_epoch`. `setting` is what that sets."""
    setting: str = ""
    random_sampler: str = ""
    """The class of its sampler, if that is one of torch's that draw an order for each epoch."""
    is_by_index: bool = False
    """That is a map-style dataset, which reads the epoch's number for each sample."""
    is_one_replica: bool = False
    """Each rank is meant to read everything, because its sampler has been told so or the ranks split the model."""
    knows_workers: bool = True
    """False for a stream whose code can't be taking a worker's part. The next says the same of a rank's."""
    knows_ranks: bool = True
    stale: dict[str, list[str]] = field(default_factory=dict)
    """What has changed since persistent workers started, by path, with its two values if they are plain."""


class Draws(NamedTuple):
    """The stretch of an RNG's sequence that one batch used."""

    ends: list[int]
    """Hashes of its state before and after."""
    length: int | None
    """It is None if the batch seeded the RNG anew."""
    landmarks: list[tuple[int, int]]
    """The rare numbers in the stretch and for some way beyond, each with its distance from the start."""


@dataclass
class Reading:
    """What one process read in one epoch. The dicts of hashes have the names of a batch's fields as keys."""

    time: float
    worker: int
    dataset: int = 0
    order: int = 0
    """A hash of the first batch's indices."""
    rows: int = 0
    ended: bool = False
    """It saw a whole stream."""
    starts: dict[str, int] = field(default_factory=dict)
    """A hash of the first batch."""
    hashes: dict[str, list[int]] = field(default_factory=dict)
    """The lowest hashes of the rows, sorted. `distinct` is their share of the rows that had them."""
    distinct: dict[str, float] = field(default_factory=dict)
    rngs: dict[str, Draws] = field(default_factory=dict)
    """For each RNG that the second batch used, by path."""
    followed: list[tuple[int, int, int]] = field(default_factory=list)
    """For the lowest indices: the index, and hashes of its place in the epoch and of its row."""


@dataclass
class ResourceGauge:
    """The use of something that can run out."""

    limit: int = 0
    peak: int = 0
    curve: list[tuple[float, int]] = field(default_factory=list)


@dataclass(frozen=True)
class SampleTimes:
    """The calls of a dataset's `__getitem__` that were timed in one process."""

    dataset: str
    count: int
    seconds: float
    slowest: tuple[tuple[float, str], ...]
    """The longest times, each with its index."""


@dataclass
class ProcessRecord:
    pid: int
    parent: int | None
    """Like every reference to a process, this is a key of `RunRecord.processes`, since pids are reused."""
    born: float
    seen: float
    """When it was last seen alive."""
    role: Role = "other"
    forked: bool = False
    iterator: int | None = None
    began: float | None = None
    """When it first delivered or fetched a batch."""
    base: int | None = None
    """A worker's anonymous memory when it was forked or, if it was spawned, at its first batch."""
    finished: float | None = None
    """When its interpreter began to shut down."""
    curve: list[tuple[float, int]] = field(default_factory=list)
    """Its anonymous memory over time. Allocation raises it, and copy-on-write doesn't."""
    snapshots: list[HeapSnapshot] = field(default_factory=list)
    garbage: UncollectedGarbage | None = None
    copied: dict[int, int] = field(default_factory=dict)
    """The bytes that it has copied of each of its iterator's `holdings`, by position."""
    copying: list[tuple[float, int]] = field(default_factory=list)
    """The sum of `copied` over time."""
    uses_cuda: bool = False
    batches: int = 0
    waited: float = 0.0
    looped: float = 0.0
    """The time from asking for the first batch to getting the latest."""
    longest_wait: float = 0.0
    """The longest that it usually waits for one batch."""
    files: ResourceGauge = field(default_factory=ResourceGauge)
    open_files: tuple[tuple[str, int], ...] = ()
    """Its descriptors by kind, commonest first, when it had about the most."""
    failure: str = ""
    """The text of the last errors that ended it, or that came out of a loader or a queue in it."""
    pools: dict[str, tuple[int, float]] = field(default_factory=dict)
    """For each file of native code that has started threads in a worker: their number, and share of its CPU time."""
    cache_limit: int = 0
    """The sum of the explicit limits of flatload's caches in it."""
    sample_times: SampleTimes | None = None
    fetched: float = 0.0
    """When a worker last said that it was making batches."""

    @property
    def title(self) -> str:
        return f"{_TITLES[self.role]} {self.pid}"

    @property
    def out_of_files(self) -> bool:
        return any(words in self.failure for words in OUT_OF_FILES)


@dataclass(frozen=True)
class ProcessUsage:
    anonymous: int
    proportional: int
    private: int = 0
    code: int = 0
    """Machine code generated at run time."""
    mapped: int = 0
    """Shared memory that it has mapped."""


@dataclass(frozen=True)
class MemorySample:
    time: float
    usage: dict[int, ProcessUsage]
    shared: int = 0
    file_cache: int = 0
    summed_rss: int = 0
    caches: int = 0
    """The part of `shared` that is in flatload's caches."""

    @property
    def footprint(self) -> int:
        return self.shared + sum(usage.proportional for usage in self.usage.values())


@dataclass(frozen=True)
class ThreadState:
    name: str
    stack: Stack = ()
    wait: Wait = "other"
    """What the kernel says that it is doing."""
    peers: tuple[int, ...] = ()
    """If it waits on a pipe, the pids in the job that have the other end."""


@dataclass(frozen=True)
class ProcessState:
    """What a process was doing during a pause."""

    threads: tuple[ThreadState, ...]
    """The main thread comes first."""
    busy: float = 0.0
    """The cores that it has used since it was last looked at."""
    moved: bool = False
    """Its main thread has run since then."""
    batches: int = 0
    """The exact number of batches that its loaders have delivered."""
    between_epochs: bool = False


@dataclass(frozen=True)
class Pause:
    """A time in which no loader of the job delivered a batch."""

    began: float
    seconds: float
    usual: float
    """The longest that a trainer usually waited for a batch before it."""
    states: dict[int, ProcessState]
    over: bool = False


@dataclass
class WorkerProfile:
    """The stacks of the processes that make batches, sampled while the training loop was waiting for them."""

    sampled: dict[Stack, int] = field(default_factory=dict)
    """The frames that the loader had called, each with its number of samples."""
    running: dict[Stack, int] = field(default_factory=dict)
    """The same, counting only a thread that was running or ready to."""
    idle: int = 0
    """The samples in which a worker had no batch to make."""
    cores_used: list[float] = field(default_factory=list)
    """The cores that the whole job used during each round of sampling."""
    starting: dict[str, list[tuple[bool, Stack]]] = field(default_factory=dict)
    """By loader's site: stacks from the waits for epochs' first batches, each with whether it is a worker's."""


@dataclass
class RunRecord:
    target: str
    command: tuple[str, ...] = ()
    """What followed `flatload doctor`, if that started the job: arguments for Python, or a whole command."""
    root: int = 0
    """The pid of the process that is watched, with its descendants."""
    probed: bool = True
    """Whether the processes ran the probe. If not, there is only evidence from /proc."""
    sharing_visible: bool = True
    seconds: float = 0.0
    ending: Ending = "running"
    status: int | None = None
    """The script's exit status, or minus the signal that ended it."""
    error: str = ""
    """The type of the first exception that ended the script or one of its trainers."""
    limit: int = 0
    available: int = 0
    samples: list[MemorySample] = field(default_factory=list)
    processes: dict[int, ProcessRecord] = field(default_factory=dict)
    iterators: dict[int, IteratorRecord] = field(default_factory=dict)
    epochs: dict[tuple[int, int], Epoch] = field(default_factory=dict)
    """By the trainer's pid and their number."""
    readings: dict[tuple[int, float], Reading] = field(default_factory=dict)
    """By the reader's pid and their time."""
    shm: ResourceGauge = field(default_factory=ResourceGauge)
    cores: int = 1
    pause: Pause | None = None
    """The pause that the job is in, or ended in."""
    earlier_pause: Pause | None = None
    """The longest wait for a batch that came in the end, or the latest for one that never came."""
    profile: WorkerProfile = field(default_factory=WorkerProfile)
    stack_error: str = ""
    """Why stacks couldn't be read."""
    sources: dict[str, str] = field(default_factory=dict)
    """The text of the program's own files, by path."""
    faults: list[str] = field(default_factory=list)
    """Inspections that failed."""

    def iterator_of(self, process: ProcessRecord) -> IteratorRecord | None:
        return None if process.iterator is None else self.iterators.get(process.iterator)

    def with_role(self, role: Role) -> list[ProcessRecord]:
        return [process for process in self.processes.values() if process.role == role]
