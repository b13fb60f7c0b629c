"""Real ImageFolder and CocoDetection."""

import copy
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.cocoeval import COCOeval
from support.datasets import as_list
from support.oracle import assert_same, same_as_torch
from support.processes import SHARED_DATA
from torchvision import datasets, transforms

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
    steps = [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    same_as_torch(datasets.ImageFolder(folder, transforms.Compose(steps)), batch_size=16, shuffle=True, num_workers=2)


def test_image_folder_after_share(folder):
    plain, shared = (datasets.ImageFolder(folder, transforms.ToTensor()) for _ in range(2))
    flatload.share(shared)
    assert isinstance(shared.samples, flatload.SharedList) and shared.imgs is shared.samples
    assert_same(list(shared), list(plain))


class Annotations(datasets.CocoDetection):
    def _load_image(self, id):
        return self.coco.loadImgs(id)[0]["file_name"]


@pytest.fixture
def coco(tmp_path):
    source = SHARED_DATA / "instances_val2014_100.json"
    if not source.exists():
        pytest.skip("needs the COCO sample")
    data = json.loads(source.read_text())
    for kind, ids in (("images", ["id"]), ("annotations", ["id", "image_id"])):
        data[kind] = [item | {id: item[id] * 4 + n for id in ids} for n in range(4) for item in data[kind]]
    (tmp_path / "coco.json").write_text(json.dumps(data))
    return Annotations(tmp_path, tmp_path / "coco.json")


@pytest.mark.slow
def test_coco_is_shared_automatically(coco):
    loader = same_as_torch(coco, batch_size=50, shuffle=True, num_workers=2, collate_fn=as_list)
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
