"""CocoDetection with 40,000 images and 280,000 annotations with polygons, a third of COCO's training set."""

import json

import common
import numpy as np
import torch
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

COUNT = 40_000


def make(folder):
    common.write_images([folder / f"{number}.jpg" for number in range(COUNT)])
    images = [{"id": number, "file_name": f"{number}.jpg", "width": 48, "height": 48} for number in range(COUNT)]
    points = np.random.default_rng(0).uniform(1, 23, (7 * COUNT, 28)).round(2).tolist()
    annotations = [
        {"id": i, "image_id": i // 7, "category_id": i % 80, "bbox": row[:4], "segmentation": [row[4:]], "iscrowd": 0}
        for i, row in enumerate(points)
    ]
    categories = [{"id": number} for number in range(80)]
    (folder / "all.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


folder = common.generated("coco", make)
common.seed()
transforms = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip()])
dataset = wrap_dataset_for_transforms_v2(CocoDetection(folder, folder / "all.json", transforms=transforms))


def collate(samples):
    return torch.stack([image for image, _ in samples]), torch.stack([target["boxes"].mean(0) for _, target in samples])


model = common.small_convnet(4)
loader = torch.utils.data.DataLoader(dataset, 64, shuffle=True, num_workers=common.WORKERS, collate_fn=collate)
common.report(model, common.train(model, loader, lambda batch: (model(batch[0] / 255) - batch[1] / 48).square().mean()))
