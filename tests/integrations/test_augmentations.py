"""Other libraries' random transforms under sample seeding."""

import numpy as np
import pytest
from support.datasets import Holder
from support.oracle import assert_same
from support.seeded import seeded

pytestmark = pytest.mark.slow
IMAGE = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)


def with_torchvision(dataset, index):
    return dataset.transform(IMAGE)


def with_albumentations(dataset, index):
    return dataset.transform(image=IMAGE)["image"]


def torchvision():
    from torchvision.transforms import v2

    steps = [v2.ToImage(), v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4)]
    return Holder(24, with_torchvision, transform=v2.Compose(steps))


def albumentations():
    A = pytest.importorskip("albumentations")
    either = A.OneOf([A.GaussNoise(), A.CoarseDropout(), A.ISONoise()], p=1)
    return Holder(
        24, with_albumentations, transform=A.Compose([A.RandomCrop(16, 16), A.Affine(rotate=(-9, 9)), either])
    )


@pytest.mark.parametrize("make", [torchvision, albumentations])
def test_the_same_batches_for_any_workers(make, start_method):
    expected = list(seeded(make(), 2))
    assert len({image.numpy().tobytes() for batch in expected for image in batch}) == 24
    for workers in (1, 3, 8) if start_method == "fork" else (3,):
        assert_same(list(seeded(make(), 2, num_workers=workers, multiprocessing_context=start_method)), expected)
