"""Property tests whose examples each start workers."""

from hypothesis import given, settings


def drawn(count, *strategies):
    """Like `given`. The default run draws a fifth of the examples, and a run with slow tests all of them."""

    def decorate(check):
        def test(pytestconfig):
            examples = count // 5 if pytestconfig.option.markexpr == "not slow" else count
            settings(max_examples=examples)(given(*strategies)(check))()

        return test

    return decorate
