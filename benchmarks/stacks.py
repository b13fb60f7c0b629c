"""The scripts of suites/stacks, under `python` and under `flatload run`. It needs the extras frameworks and stacks."""

import functools
import sys
from pathlib import Path

from harness import MIB, interleaved, main, table

sys.path.append(str(Path(__file__).resolve().parents[1] / "suites" / "stacks"))
import running


def generated():
    return set(Path(running.DATA).glob("*/done"))


def pair(stack, sides):
    before, results = generated(), running.run(stack, sides)
    return results if generated() == before else pair(stack, sides)  # Making the data counts towards one side's peak.


def measure(stack):
    theirs, ours = both = interleaved(functools.partial(pair, stack), (False, True), 3)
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
