import pytest

import flatload


@pytest.fixture(autouse=True)
def undo():
    yield
    flatload.uninstall()
