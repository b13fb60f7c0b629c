"""Samples that cost something: text, audio, and JPEGs that feed a model. Each loader runs at its own best settings."""

import itertools
import math
import os
import sysconfig
import tempfile
import time
import wave
from pathlib import Path

import numpy as np
import torch
from harness import MIB, case, main, medians, run, table
from loaders import LOADERS, one_thread_each
from torch.nn.utils.rnn import pad_sequence
from workloads import augmented_folder, write_jpegs

from flatload.distributed.cores import rank_cores

SAMPLE_RATE = 16_000
TRIAL_SECONDS = 0.7
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
CONTENDERS = [name for name in LOADERS if "torchdata" not in name and (name.endswith("threads") or not FREE_THREADED)]


class Tokenized:
    """100,000 examples of 8 to 512 tokens, as the lists that a tokenizer gives."""

    def __init__(self):
        draw, vocabulary = np.random.default_rng(0), np.arange(30_522).astype(object)
        lengths = draw.lognormal(4.5, 0.7, 100_000).clip(8, 512).astype(int).tolist()
        self.examples = [{"ids": draw.choice(vocabulary, length).tolist(), "label": length % 2} for length in lengths]

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        example = self.examples[index]
        return torch.tensor(example["ids"]), example["label"]


def pad_text(samples):
    ids, labels = zip(*samples, strict=True)
    mask = pad_sequence([torch.ones_like(one) for one in ids], batch_first=True)
    return pad_sequence(ids, batch_first=True), mask, torch.tensor(labels)


def write_clips(root):
    """200 WAV files of 1 to 10 seconds."""
    draw = np.random.default_rng(0)
    for number in range(200):
        with wave.open(f"{root}/{number}.wav", "wb") as file:
            file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            file.writeframes(draw.normal(0, 3000, int(draw.uniform(1, 10) * SAMPLE_RATE)).astype("<i2").tobytes())


class Clips:
    """Each is read, given a random gain and made into a log spectrogram."""

    def __init__(self, root):
        self.paths, self.window = sorted(map(str, Path(root).glob("*.wav"))) * 12, torch.hann_window(400)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with wave.open(self.paths[index]) as file:
            levels = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32)
        signal = torch.from_numpy(levels) * (torch.rand(()) + 0.5) / 32768
        return torch.stft(signal, 400, 160, window=self.window, return_complex=True).abs().log1p().T, index


def pad_clips(samples):
    frames, labels = zip(*samples, strict=True)
    return pad_sequence(frames, batch_first=True), torch.tensor(list(map(len, frames))), torch.tensor(labels)


def training_step():
    nn = torch.nn
    layers = nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    return step


def read_all(batch):
    """A copy to a GPU would read every byte."""
    for field in batch:
        field.sum()


WORKLOADS = {
    "text": lambda root: (Tokenized(), 32, pad_text, read_all),
    "audio": lambda root: (Clips(root), 16, pad_clips, read_all),
    "jpegs": lambda root: (augmented_folder(root), 32, None, training_step()),
}


@case
def best_settings(name, workload, root):
    """Tries each for a moment, from its second round of batches on, so that starting workers doesn't count."""
    one_thread_each()
    dataset, size, collate, consume = WORKLOADS[workload](root)
    cores, rates = rank_cores(), {}
    for workers, prefetch in itertools.product(sorted({1, cores, 2 * cores}), (1, 2, 8)):
        batches = iter(LOADERS[name](dataset, size, collate, workers, prefetch))
        for batch in itertools.islice(batches, workers + 1):
            consume(batch)
        started = time.monotonic()
        for count, batch in enumerate(batches, 1):
            consume(batch)
            rates[workers, prefetch] = count / (seconds := time.monotonic() - started)
            if seconds > TRIAL_SECONDS:
                break
        getattr(batches, "close", lambda: None)()
        del batches
    # A difference within the noise is no reason to take more memory.
    return {"settings": min((one for one in rates if rates[one] >= 0.95 * max(rates.values())), key=math.prod)}


@case
def epoch(name, workload, root, settings):
    one_thread_each()
    dataset, size, collate, consume = WORKLOADS[workload](root)
    loader, first, count = LOADERS[name](dataset, size, collate, *settings), None, 0
    started = time.monotonic()
    for batch in loader:
        first = first or time.monotonic()
        consume(batch)
        count += len(batch[0])
    ended = time.monotonic()
    assert count == len(dataset)
    return {"started": started, "rate": count / (ended - started), "running": (count - size) / (ended - first)}


def compare(workload, root=None):
    setups = [(name, workload, root, run(best_settings, name, workload, root)["settings"]) for name in CONTENDERS]
    results = dict(zip(CONTENDERS, medians(epoch, *setups, repeats=1 if FREE_THREADED else 3), strict=True))
    for setup in setups:
        results[setup[0]]["peak"] = run(epoch, *setup, watch=0.2).peak() / MIB
    for name, *_, (workers, prefetch) in setups:
        result, (library, method) = results[name], name.split(", ")
        label, ours = f"{name}: {workers}, prefetch {prefetch}", results[f"flatload, {method}"]
        shown = f"{result['rate']:,.0f}/s, {result['running']:,.0f}/s, {result['peak']:,.0f} MiB"
        ratios = f"{ours['rate'] / result['rate']:.2f}x the speed, {ours['peak'] / result['peak']:.2f}x the memory"
        if library == "flatload":
            yield label, "", shown, "", None
        elif method == "processes":
            yield label, shown, ratios, "faster", ours["rate"] > result["rate"]
        else:
            yield label, shown, ratios, "no more memory", ours["peak"] <= result["peak"]


@table
def text():
    """Tokenized text, padded in batches of 32: samples/s over an epoch, and after its first batch; peak footprint"""
    yield from compare("text")


@table
def audio():
    """2,400 audio clips, padded in batches of 16: the same"""
    with tempfile.TemporaryDirectory() as root:
        write_clips(root)
        yield from compare("audio", root)


@table
def jpegs():
    """3,200 JPEGs with augmentations that train a small CNN, in batches of 32: the same"""
    with tempfile.TemporaryDirectory() as root:
        write_jpegs(root, 3200)
        yield from compare("jpegs", root)


if __name__ == "__main__":
    if FREE_THREADED:
        os.environ["PYTHON_GIL"] = "0"  # For the cases. torchvision imports triton, which would turn the GIL on.
    main()
