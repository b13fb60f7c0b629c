"""The footprint over time, by process and kind."""

from collections import defaultdict

from flatload.doctor.record import RunRecord
from flatload.doctor.report import Timeline

_MOST_TRAINERS = 8


def timeline(record: RunRecord) -> Timeline:
    parts: dict[str, list[int]] = defaultdict(lambda: [0] * len(record.samples))
    apart = 1 < len(record.with_role("trainer")) <= _MOST_TRAINERS

    def band(key: int | None) -> str:
        """Return the timeline label of the training process that this process is, or descends from."""
        while key in record.processes and key is not None:
            if (process := record.processes[key]).role == "trainer":
                return f"training process {process.pid}" if apart else "training process"
            key = process.parent
        return "other processes"

    for position, sample in enumerate(record.samples):
        for key, usage in sample.usage.items():
            process = record.processes[key]
            if process.role == "worker":
                # Pages that a forked worker still shares with its parent count as the parent's.
                own = min(usage.private, usage.proportional) if process.forked else usage.proportional
                allocated = min(max(usage.anonymous - process.base, 0), own) if process.forked and process.base else own
                parts[band(key)][position] += usage.proportional - own
                parts["workers, copied"][position] += own - allocated
                parts["workers, allocated" if record.probed else "workers, private"][position] += allocated
            else:
                is_trainers = process.role == "trainer" or process.forked
                parts[band(key) if is_trainers else "other processes"][position] += usage.proportional
        parts["shared memory"][position] = sample.shared
    order = ("training", "other", "workers", "shared")
    names = sorted(parts, key=lambda name: (next(i for i, start in enumerate(order) if name.startswith(start)), name))
    seconds = tuple(round(sample.time, 2) for sample in record.samples)
    return Timeline(seconds, {name: tuple(parts[name]) for name in names if any(parts[name])})
