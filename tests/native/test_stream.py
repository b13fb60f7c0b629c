"""Copying past the caches copies what memmove does, and no byte more."""

import numpy as np
import pytest

native = pytest.importorskip("flatload.memory._stream")


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 127, 128, 129, 10_001])
def test_any_alignment(size):
    for offset in range(65):
        source = np.random.default_rng(offset).integers(1, 256, size + offset % 7, np.uint8)[offset % 7 :]
        target = np.zeros(offset + size + 64, np.uint8)
        native.copy(target.ctypes.data + offset, source.ctypes.data, size)
        assert target.tobytes() == bytes(offset) + source.tobytes() + bytes(64)
