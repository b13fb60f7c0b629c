"""The datasets that several benchmarks use."""

import contextlib
import gc
import io
import json
import random
import tempfile
from pathlib import Path

import numpy as np
from harness import SHARED_DATA

COCO_SAMPLE = SHARED_DATA / "instances_val2014_100.json"


def generate_records(count):
    draw = random.Random(0).random
    for number in range(count):
        yield {
            "path": f"images/train/{number:09d}.jpg",
            "label": number % 1000,
            "box": [draw(), draw(), draw(), draw()],
        }


class Records:
    """A list of dicts, each of which is made into numbers and an array."""

    def __init__(self, count):
        gc.disable()  # It only shortens the building.
        self.records = list(generate_records(count))
        gc.enable()

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return len(record["path"]), record["label"], np.array(record["box"], np.float32)


@contextlib.contextmanager
def coco_file(objects=400_000):
    """The real sample's annotations and images, repeated under new ids."""
    data = json.loads(COCO_SAMPLE.read_text())
    copies = -(-objects // len(data["annotations"]))
    for kind, ids in (("images", ["id"]), ("annotations", ["id", "image_id"])):
        data[kind] = [item | {id: item[id] * copies + n for id in ids} for n in range(copies) for item in data[kind]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "annotations.json"
        path.write_text(json.dumps(data | {"annotations": data["annotations"][:objects]}))
        del data
        yield str(path)


def coco_dataset(path):
    """CocoDetection without the pictures, which the sample doesn't have. A target is reduced to boxes and labels."""
    from torchvision.datasets import CocoDetection

    class Annotations(CocoDetection):
        def _load_image(self, id):
            return self.coco.loadImgs(id)[0]["file_name"]

    def boxes(target):
        return [(*one["bbox"], one["category_id"], one["iscrowd"], len(one["segmentation"])) for one in target]

    with contextlib.redirect_stdout(io.StringIO()):
        return Annotations("", path, target_transform=boxes)


def keep_as_list(samples):
    return samples


def write_jpegs(root, count):
    """An image folder of ten classes, whose files are links to 100 pictures of 500x375."""
    from PIL import Image

    noise = np.random.default_rng(0)
    for number in range(count):
        (folder := Path(root) / str(number % 10)).mkdir(exist_ok=True)
        if number < 100:
            coarse = Image.fromarray(noise.integers(256, size=(60, 80, 3), dtype=np.uint8))
            coarse.resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=90)
        else:
            (folder / f"{number}.jpg").hardlink_to(folder / f"{number % 100}.jpg")


def augmented_folder(root):
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return datasets.ImageFolder(root, transforms.Compose([*steps, transforms.Normalize([0.45] * 3, [0.22] * 3)]))


class Constant:
    def __init__(self, length):
        import torch

        self.length, self.picture = length, torch.rand(3, 224, 224)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.picture, index
