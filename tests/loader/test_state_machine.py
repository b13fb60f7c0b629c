"""`benchmarks/restores.py` runs the same machine for longer, and under spawn too."""

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from support.state_machine import InterruptedRuns


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Ctrl-C may arrive in a finalizer.
def test_any_mix_of_interruptions_gives_the_unbroken_run(pytestconfig):
    examples = 4 if pytestconfig.option.markexpr == "not slow" else 8
    brief = settings(max_examples=examples, stateful_step_count=8, phases=[Phase.generate])
    run_state_machine_as_test(InterruptedRuns, settings=brief)
