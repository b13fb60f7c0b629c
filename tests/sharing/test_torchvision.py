"""Real ImageFolder and CocoDetection.

torchvision is imported only as these tests run. Its 165 MiB would otherwise slow down each fork of every test process.
"""

import copy
import json
import random

import numpy as np
import pytest
from PIL import Image
from pycocotools.cocoeval import COCOeval
from support.datasets import as_list
from support.oracle import assert_same, same_as_torch

import flatload


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, pixels = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for number in range(80):
        (root / f"class{number % 4}").mkdir(exist_ok=True)
        Image.fromarray(pixels.integers(256, size=(40, 50, 3), dtype=np.uint8)).save(
            root / f"class{number % 4}/{number}.jpg"
        )
    return root


def test_image_folder_with_augmentations(folder):
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    same_as_torch(datasets.ImageFolder(folder, transforms.Compose(steps)), batch_size=16, shuffle=True, num_workers=2)


def test_image_folder_after_share(folder):
    from torchvision import datasets, transforms

    plain, shared = (datasets.ImageFolder(folder, transforms.ToTensor()) for _ in range(2))
    flatload.share(shared)
    assert isinstance(shared.samples, flatload.SharedList) and shared.imgs is shared.samples
    assert_same(list(shared), list(plain))


def annotation(number, image, rng):
    """An object with one or two polygons for its outline, or now and then a crowd with a run-length mask."""
    x, y, width, height = (round(rng.uniform(5, 200), 2) for _ in range(4))
    crowd = number % 90 == 0
    if crowd:
        runs = [rng.randrange(1, 400) for _ in range(300)]
        outline = {"counts": [*runs, image["height"] * image["width"] - sum(runs)]}
        outline["size"] = [image["height"], image["width"]]
    else:
        sides = [(x, width), (y, height)]
        outline = [
            [round(low + rng.random() * extent, 2) for _ in range(rng.randrange(6, 45)) for low, extent in sides]
            for _ in range(1 + (number % 10 == 0))
        ]
    return {
        "segmentation": outline,
        "area": sum(runs[1::2]) if crowd else width * height / 2,
        "iscrowd": int(crowd),
        "image_id": image["id"],
        "bbox": [int(side) if crowd else side for side in (x, y, width, height)],
        "category_id": rng.choice([1, rng.randint(1, 80)]),
        "id": number + crowd * 900_000_000_000,
    }


@pytest.fixture(scope="module")
def coco_file(tmp_path_factory):
    """Made-up annotations in COCO's format. As in the real ones, ids have gaps and some images have no objects."""
    rng = random.Random(0)
    images = [
        {"license": 1, "file_name": f"{id:012}.jpg", "height": rng.choice([427, 480]), "width": 640, "id": id}
        for id in rng.sample(range(600_000), 400)
    ]
    data = {
        "info": {"description": "Made up"},
        "licenses": [{"id": 1, "name": "None"}],
        "images": images,
        "annotations": [annotation(number, rng.choice(images[:-4]), rng) for number in range(1, 3400)],
        "categories": [
            {"supercategory": f"group {id // 8}", "id": id, "name": "person" if id == 1 else f"thing {id}"}
            for id in range(1, 81)
        ],
    }
    file = tmp_path_factory.mktemp("coco") / "instances.json"
    file.write_text(json.dumps(data))
    return file


@pytest.fixture
def coco(coco_file):
    from torchvision import datasets

    class Annotations(datasets.CocoDetection):
        def _load_image(self, id):
            return self.coco.loadImgs(id)[0]["file_name"]

    return Annotations(coco_file.parent, coco_file)


@pytest.mark.slow
def test_coco_is_shared_automatically(coco):
    loader = same_as_torch(coco, copies=False, batch_size=50, shuffle=True, num_workers=2, collate_fn=as_list)
    assert {"dataset.coco.anns", "dataset.coco.imgToAnns"} <= {part.path for part in loader.stats().shared}


def queries(coco):
    category, image = coco.getCatIds(catNms=["person"]), coco.getImgIds()[3]
    found = coco.loadAnns(coco.getAnnIds(imgIds=image, iscrowd=None))
    results = coco.loadRes([{**annotation, "score": 0.9} for annotation in found])
    evaluation = COCOeval(coco, results, "segm")
    evaluation.params.imgIds, evaluation.params.catIds = [image], [found[0]["category_id"]]
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    by_category = sorted(coco.getImgIds(catIds=category)), coco.getAnnIds(catIds=category, areaRng=[0, 500])
    return (
        by_category,
        coco.loadCats(category),
        coco.annToMask(found[0]),
        coco.getImgIds(catIds=[999]),
        evaluation.stats,
    )


def test_coco_after_share(coco):
    shared = flatload.share(copy.deepcopy(coco))
    assert isinstance(shared.coco.anns, flatload.SharedDict)
    assert_same(list(shared), list(coco))
    assert_same(queries(shared.coco), queries(coco.coco))
