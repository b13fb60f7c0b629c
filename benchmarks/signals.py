"""Signals at random moments: whether what their handlers raise reaches the program."""

import sys
from pathlib import Path

from harness import case, main, run, table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import interrupting

SIGNALS = 1000


@case
def interrupted(each):
    return interrupting.lost_signals(list(interrupting.WORKLOADS), each, seed=1)


@table
def signals():
    """SIGINT, SIGTERM and SIGUSR1 from another process, whose handlers raise four classes of exception"""
    each = SIGNALS // len(interrupting.WORKLOADS)
    for name, counts in run(interrupted, each).values.items():
        yield (
            name,
            "",
            ", ".join(f"{count} {how}" for how, count in counts.items()),
            "none lost",
            counts == {"arrived": each},
        )


if __name__ == "__main__":
    main()
