"""The scripts of suites/stacks, under `python` and under `flatload run`. It needs the extras frameworks and stacks."""

import functools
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
    return {name: result[name] for name in ("weights", "peak", "workers", "seconds", "processor")}


def measure(stack):
    theirs, ours = both = medians(train, (stack, False), (stack, True), repeats=5)
    peak, seconds, processor = (ours.over(theirs, name) for name in ("peak", "seconds", "processor"))
    cells = [f"{one['peak'] / MIB:,.0f}; {one['workers'] / MIB:,.0f}; {one['seconds']:.1f} s" for one in both]
    same = theirs["weights"] == ours["weights"]
    ratios = f"peak {peak}; epoch {seconds}; processor time {processor}"
    label = f"{stack}: {'the same' if same else 'DIFFERENT'} weights"
    yield label, cells[0], f"{cells[1]}; {ratios}", "within 3%", same and max(peak, seconds) <= 1.03


for stack in running.STACKS:
    table(functools.partial(measure, stack), stack, "Peak footprint and what 4 workers add, in MiB; the epoch")

if __name__ == "__main__":
    main()
