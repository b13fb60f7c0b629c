"""These tests need neither torch nor the loader, so that they can run under any Python and any sanitizer."""

import functools
import gc
import os
import traceback


def in_a_fork(test):
    """The extensions change a process for good, as they only ever run in a worker."""

    @functools.wraps(test)
    def run(*arguments, **options):
        if (pid := os.fork()) == 0:
            status = 1
            gc.freeze()  # As a worker does.
            try:
                test(*arguments, **options)
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0, "see the captured stderr"

    return run
