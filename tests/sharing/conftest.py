import pytest

from flatload.sharing import copy_on_read


@pytest.fixture
def packing(monkeypatch):
    """As if flatload had been installed without a compiler."""
    monkeypatch.setattr(copy_on_read, "AVAILABLE", False)


@pytest.fixture(params=["copy on read", "packing"])
def each_means(request):
    if request.param == "packing":
        request.getfixturevalue("packing")
    elif not copy_on_read.AVAILABLE:
        pytest.skip("needs the C extension")
