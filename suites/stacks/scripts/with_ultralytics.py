"""10,000 images with 7 boxes each, in YOLO's format. Its trainer allows no workers on a CPU, so the loop is ours."""

import time

import common
import numpy as np
from ultralytics.cfg import get_cfg
from ultralytics.data.build import InfiniteDataLoader, build_yolo_dataset, seed_worker
from ultralytics.nn.tasks import DetectionModel

COUNT = 10_000


def make(folder):
    common.write_images([folder / "images" / f"{number}.jpg" for number in range(COUNT)], 64)
    (folder / "labels").mkdir(exist_ok=True)
    for number, boxes in enumerate(np.random.default_rng(0).uniform(0.2, 0.6, (COUNT, 7, 4))):
        rows = (f"{kind} {' '.join(f'{value:.4f}' for value in box)}" for kind, box in enumerate(boxes))
        (folder / "labels" / f"{number}.txt").write_text("\n".join(rows))


folder, settings = common.generated("yolo", make), get_cfg(overrides={"imgsz": 64})
names = {number: str(number) for number in range(7)}
dataset = build_yolo_dataset(settings, str(folder / "images"), 64, {"names": names, "nc": 7, "channels": 3})
common.seed()
layers = {"backbone": [[-1, 1, "Conv", [8, 3, 4]], [-1, 1, "Conv", [16, 3, 4]]], "head": [[[1], 1, "Detect", ["nc"]]]}
model = DetectionModel({"nc": 7, **layers}, verbose=False)
model.args, started = settings, common.start_clock()
options = {"num_workers": common.WORKERS, "collate_fn": dataset.collate_fn, "worker_init_fn": seed_worker}
loader = InfiniteDataLoader(dataset, batch_size=64, shuffle=True, **options)
common.train(model, loader, lambda batch: model({**batch, "img": batch["img"] / 255})[0].sum() / 640)
common.report(model, time.monotonic() - started)
