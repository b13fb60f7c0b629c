import pytest

from flatload.sharing import copy_on_read


def pytest_collection_modifyitems(config, items):
    """Deselect the cases of a borrowed suite that the class which runs it calls irrelevant."""
    kept, irrelevant = [], []
    for item in items:
        judge = getattr(getattr(item, "cls", None), "is_irrelevant", None)
        options = item.callspec.params if hasattr(item, "callspec") else {}
        (irrelevant if judge and judge(item.function, options) else kept).append(item)
    config.hook.pytest_deselected(items=irrelevant)
    items[:] = kept


@pytest.fixture(params=["fork", "forkserver"], ids=["copy on read", "packing"])
def each_means(request):
    """The loader's options that lead to each means of sharing."""
    if request.param == "fork" and not copy_on_read.AVAILABLE:
        pytest.skip("needs the C extension")
    return {"multiprocessing_context": request.param}
