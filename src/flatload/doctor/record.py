"""What is known about a run, as plain data. Sizes are in bytes, and times in seconds since the recording began."""

from dataclasses import dataclass, field
from typing import Literal

from flatload.doctor.stacks import Stack

Role = Literal["trainer", "worker", "other"]
Ending = Literal["exited", "stopped", "interrupted", "out-of-memory", "nearly-full", "gone", "left", "running"]
"""How a recording ended. With "left", the doctor stopped watching a job that is still running."""
Wait = Literal[
    "running",
    "disk",
    "sleep",
    "lock",
    "timed lock",
    "file lock",
    "pipe write",
    "pipe read",
    "child",
    "stopped",
    "other",
    "unknown",
]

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
    arrays: tuple[tuple[str, str], ...] = ()
    """Where its newest item has tensors or arrays, and the method that copies each. "" is the item itself."""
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
    readers: int = 0
    """Open files of a library that keeps a native cache for each."""
    reader: str = ""
    """That library's package."""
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
class ResourceGauge:
    """The use of something that can run out."""

    limit: int = 0
    peak: int = 0
    curve: list[tuple[float, int]] = field(default_factory=list)


@dataclass(frozen=True)
class OpenFiles:
    """A process's descriptors of one kind."""

    kind: str
    count: int
    example: str = ""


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
    libraries: tuple[str, ...] = ()
    batches: int = 0
    waited: float = 0.0
    looped: float = 0.0
    """The time from asking for the first batch to getting the latest."""
    longest_wait: float = 0.0
    """The longest that it usually waits for one batch."""
    files: ResourceGauge = field(default_factory=ResourceGauge)
    open_files: tuple[OpenFiles, ...] = ()
    """Its descriptors by kind, commonest first, when it had about the most."""
    out_of_files: bool = False
    """It ended with an error about too many open files."""
    cache_limit: int = 0
    """The sum of the explicit limits of flatload's caches in it."""
    sample_times: SampleTimes | None = None
    fetched: float = 0.0
    """When a worker last said that it was making batches."""

    @property
    def title(self) -> str:
        return f"{_TITLES[self.role]} {self.pid}"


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
    """The exact number of batches that its loaders have delivered. The next two are about the latest epoch."""
    epoch_batches: int = 0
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
