"""The scripts of suites/stacks, under `python` and under `flatload run`. It needs the extras frameworks and stacks."""

import sys
from pathlib import Path

from harness import MIB, case, main, medians, table

sys.path.append(str(Path(__file__).resolve().parents[1] / "suites" / "stacks"))
import running


def generated():
    return set(Path(running.DATA).glob("*/done"))


@case
def train(stack, ours):
    before = generated()
    result = running.run(stack, ours=ours)
    if generated() != before:  # Making the data counted towards that run's peak.
        result = running.run(stack, ours=ours)
    return {name: result[name] for name in ("weights", "peak", "workers", "seconds")}


@table
def stacks():
    """Each stack with 4 workers: peak footprint and what workers add, in MiB; the epoch"""
    for stack in running.STACKS:
        theirs, ours = both = medians(train, (stack, False), (stack, True))
        cells = (f"{one['peak'] / MIB:,.0f}; {one['workers'] / MIB:,.0f}; {one['seconds']:.1f} s" for one in both)
        same = theirs["weights"] == ours["weights"]
        level = all(ours[name] <= 1.05 * theirs[name] for name in ("peak", "seconds"))
        halved = theirs["workers"] <= 300 * MIB or 2 * ours["workers"] <= theirs["workers"]
        target = "within 5%, and half of over 300 MiB"
        yield f"{stack}: {'the same' if same else 'DIFFERENT'} weights", *cells, target, same and level and halved


if __name__ == "__main__":
    main()
