"""Property tests whose examples each start workers."""

import pytest
from hypothesis import given, settings


def drawn(count, *strategies):
    """Like `given`. The default run draws a fifth of the examples, and the slow run all of them."""

    def decorate(check):
        @pytest.mark.parametrize("examples", [count // 5, pytest.param(count, marks=pytest.mark.slow)])
        def test(examples):
            settings(max_examples=examples)(given(*strategies)(check))()

        return test

    return decorate
