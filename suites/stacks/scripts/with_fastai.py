"""13,000 JPEGs in class folders, as many as Imagenette has, through a DataBlock."""

import common
from fastai.vision import all as fast

files = sorted(common.image_folder(13_000).glob("*/*.jpg"))
common.seed()
block = fast.DataBlock((fast.ImageBlock, fast.CategoryBlock), get_y=fast.parent_label, item_tfms=fast.RandomCrop(32))
learner = fast.Learner(
    block.dataloaders(files, bs=64, num_workers=common.WORKERS, device="cpu"), common.small_convnet()
)
common.report(learner.model, common.timed(lambda: learner.fit(1)))
