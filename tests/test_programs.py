"""Generated programs yield the same under torch's loader and ours. benchmarks/programs.py runs many more."""

import itertools

import torch
from support.programs import difference, generate, run

import flatload

PROGRAMS = 20


def is_quick(program):
    """A worker that isn't forked has to import what its dataset needs."""
    return "fork" in program.traits or (program.start_method == "forkserver" and "slow_import" not in program.traits)


def test_generated_programs_yield_the_same_as_under_torch(monkeypatch):
    monkeypatch.setattr("flatload.sharing.forked._LEAST_SEARCHED_BYTES", 0)  # As it is for a large dataset.
    failures, sharing = [], 0
    for program in itertools.islice(filter(is_quick, map(generate, itertools.count())), PROGRAMS):
        print(program)  # In case it raises.
        theirs, _ = run(program, torch.utils.data.DataLoader)
        ours, shared = run(program, flatload.DataLoader)
        sharing += shared
        if where := difference(theirs, ours):
            failures.append(f"{program}\n  {where}")
    assert not failures, "\n".join(failures)
    assert sharing > PROGRAMS / 3
