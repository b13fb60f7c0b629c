import multiprocessing
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "flatload", deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("flatload")

# Python 3.14 defaults to forkserver, which can't send a test's local functions. The fixture covers each method.
multiprocessing.set_start_method("fork", force=True)
# Each worker would otherwise spend seconds importing these.
multiprocessing.set_forkserver_preload(["hypothesis", "pytest", "torch", "flatload.loader.workers.worker"])
# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def start_method(request):
    return request.param
