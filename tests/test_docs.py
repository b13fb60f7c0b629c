"""The README and the manual: their Python blocks run, in order, and their links lead somewhere."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import Holder, records
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import flatload

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def read(dataset, index):
    return torch.rand(3, 8, 8), dataset.records[index]["label"]


def build_dataset():
    return Holder(100, read, records=records(100))


@pytest.fixture
def readers_own(tmp_path, monkeypatch):
    """The names and files that the pages take their reader to have."""
    import zarr

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("flatload"), "level", logging.NOTSET)
    zarr.open("frames.zarr", mode="w", shape=(200, 4, 3), chunks=(10, 4, 3), dtype="u1")[:] = 1
    Path("train/cat").mkdir(parents=True)
    Image.fromarray(np.zeros((8, 8, 3), np.uint8)).save("train/cat/0.jpg")
    loader = torch.utils.data.DataLoader(build_dataset(), 10)
    names = {"dataset": build_dataset(), "build_dataset": build_dataset, "loader": loader, "model": torch.nn.Flatten()}
    names["train"] = lambda model, loader: [model(images) for images, _ in loader]
    return {"__name__": __name__, "torch": torch, "ImageFolder": ImageFolder, "v2": v2, **names}


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_python_blocks_run(page, readers_own):
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), readers_own)
    assert "flatload" in readers_own


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_has_every_public_name():
    assert [name for name in flatload.__all__ if not re.search(rf"`{name}[(`]", PAGES["api.md"].read_text())] == []
