import pytest

from flatload.sharing import copy_on_read


@pytest.fixture(params=["fork", "forkserver"], ids=["copy on read", "packing"])
def each_means(request):
    """The loader's options that lead to each means of sharing."""
    if request.param == "fork" and not copy_on_read.AVAILABLE:
        pytest.skip("needs the C extension")
    return {"multiprocessing_context": request.param}
