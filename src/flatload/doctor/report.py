"""The doctor's conclusions, as plain data."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from flatload._stable import stable

FORMAT = 1

Verdict = Literal["wrong-data", "growing", "wasteful", "healthy", "inconclusive"]
WrongData = Literal["stale-dataset", "repeated-samples", "repeated-augmentations"]
Cause = Literal[
    WrongData,
    "shared-memory-full",
    "worker-killed",
    "open-files",
    "stalled",
    "copy-on-write",
    "pickled-dataset",
    "rank-copies",
    "prefetch",
    "sampler",
    "worker-pileup",
    "worker-growth",
    "main-growth",
    "native-growth",
    "uncollected-cycles",
    "kept-batches",
    "kept-views",
    "autograd-graph",
    "oversubscription",
    "epoch-start",
    "slow-samples",
]


@stable
@dataclass(frozen=True)
class ThreadStack:
    """Where a thread was during a stall, in each of the processes in which it was at the same place."""

    role: str
    pids: tuple[int, ...]
    thread: str
    activity: str
    frames: tuple[str, ...]
    """Outermost first, as in a traceback."""


@stable
@dataclass(frozen=True)
class Finding:
    """One cause of wrong data, growing memory or waste, as listed in the `findings` of a `watch()` report.

    Attributes:
        cause: The kind of problem, such as "copy-on-write" or "kept-batches".
        culprit: What is to blame, such as a variable, an attribute of the dataset or a line of code.
        bytes: The estimated memory that this cause accounts for.
        fix: What to do. Lines of code are indented by four spaces.
        evidence: The measurements behind the finding, as text.
        growing: Whether the memory was still rising.
        guess: True if the growth was measured, but the culprit is only the likeliest one.
        seconds: The time lost, for the causes that cost time.
        stacks: For "stalled", where each process was. Each has `role`, `pids`, `thread`, `activity` and `frames`.
        details: Further lines of evidence, such as where the workers' time goes.

    Example:
        >>> with flatload.watch() as report:
        ...     batches = list(flatload.DataLoader(range(8)))
        >>> for finding in report.findings:  # There are none in a run this small.
        ...     print(finding.cause, finding.culprit, finding.fix)
    """

    cause: Cause
    culprit: str
    bytes: int
    fix: str
    evidence: str
    growing: bool = False
    guess: bool = False
    seconds: float = 0.0
    stacks: tuple[ThreadStack, ...] = ()
    details: tuple[str, ...] = ()


@stable
@dataclass(frozen=True)
class Timeline:
    seconds: tuple[float, ...] = ()
    parts: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    """The footprint at each of those times, split by process and kind of memory."""

    def totals(self) -> list[int]:
        return [sum(sizes) for sizes in zip(*self.parts.values(), strict=True)]


@stable
@dataclass(frozen=True)
class Report:
    verdict: Verdict
    summary: str
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    target: str
    seconds: float
    exit_status: int | None
    peak_bytes: int
    limit_bytes: int
    growth_bytes_per_minute: int | None
    seconds_to_limit: float | None
    waiting_share: float | None
    timeline: Timeline

    def to_dict(self) -> dict[str, Any]:
        report: dict[str, Any] = {"format": FORMAT, **dataclasses.asdict(self)}
        for finding in report["findings"]:
            for key in ("seconds", "stacks", "details"):  # These apply to only a few causes.
                if not finding[key]:
                    del finding[key]
        return report
