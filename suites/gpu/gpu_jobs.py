"""The jobs. Each runs in a fresh process, since CUDA can't be stopped once it has started, and returns plain data."""

import io
import json
import os
import signal
import sys
import time
import warnings
import zlib

import numpy as np
import torch
import torch.distributed as dist
from support.oracle import seed_all

import flatload
from flatload.memory import usage

DEVICE = os.environ["SUITE_DEVICE"]
ON_GPU = DEVICE == "cuda"
LOADERS = {"torch": torch.utils.data.DataLoader, "flatload": flatload.DataLoader}

# These make two runs on the same batches end with the same weights.
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.backends.cudnn.benchmark = False


def checksum(*tensors):
    return zlib.crc32(b"".join(tensor.detach().cpu().contiguous().numpy().tobytes() for tensor in tensors))


class Filled(torch.utils.data.Dataset):
    """Each sample is full of its index. A batch of them is large enough to travel in a block that is reused."""

    def __len__(self):
        return 256

    def __getitem__(self, index):
        return {"image": torch.full((3, 128, 128), float(index)), "index": index}


def pin(options):
    """Count the batches, the pinned ones, and those that reach the device intact although their copies are late."""
    busy = torch.ones(4096 if ON_GPU else 8, 4096 if ON_GPU else 8, device=DEVICE)
    loader = flatload.DataLoader(Filled(), 8, pin_memory=True, **options)
    pinned, copies = 0, []
    for _ in range(2):
        for batch in loader:
            pinned += all(ON_GPU and tensor.is_pinned() for tensor in batch.values())
            for _ in range(5):  # The copy waits behind these, while the loop drops its batch and takes more.
                busy @ busy
            copies.append((batch["image"].to(DEVICE, non_blocking=True), batch["index"].tolist()))
    intact = sum(image.amin((1, 2, 3)).tolist() == image.amax((1, 2, 3)).tolist() == index for image, index in copies)
    return {"batches": len(copies), "pinned": pinned, "intact": intact}


class Records(torch.utils.data.Dataset):
    """It has enough records to be shared."""

    def __init__(self, leak=0):
        self.records = [{"label": number % 10, "name": f"record {number}"} for number in range(100_000)]
        self.leak, self.kept = leak, []

    def __len__(self):
        return 1280

    def __getitem__(self, index):
        if self.leak:
            self.kept.append(np.ones(self.leak, np.uint8))
        return torch.rand(32), self.records[index * 71]["label"]


def _model():
    seed_all()
    layers = torch.nn.Linear(32, 64), torch.nn.Dropout(), torch.nn.Linear(64, 10)
    return torch.nn.Sequential(*layers).to(DEVICE)


def _train(model, loader, after_step):
    optimizer, step = torch.optim.SGD(model.parameters(), 0.1), 0
    for _ in range(2):
        for inputs, labels in (batches := iter(loader)):
            outputs = model(inputs.to(DEVICE, non_blocking=True))
            optimizer.zero_grad()
            # Unlike cross_entropy's, these operations are deterministic on a GPU.
            (outputs - labels.to(DEVICE, non_blocking=True)[:, None]).square().mean().div(100).backward()
            optimizer.step()
            after_step(step := step + 1, batches)
    assert all(weights.isfinite().all() for weights in model.parameters())
    return checksum(*model.parameters())


def _kill_a_worker(step, batches):
    if step == 10:
        os.kill(batches._workers[0].pid, signal.SIGKILL)


def train_forked(kind, trouble, options):
    """Train with workers that are forked after CUDA has started. Dropout shows any change to the device's RNG."""
    model, dataset = _model(), Records(leak=(1 << 18) * (trouble == "leak"))
    assert torch.cuda.is_initialized() == ON_GPU
    if trouble == "on device":  # A forked worker may be unable to read these, and the dataset never does.
        dataset.unread = torch.ones(1000, device=DEVICE)
    elif trouble == "pinned":
        dataset.unread = torch.ones(1000, pin_memory=ON_GPU)
    options = {"num_workers": 2, **options}
    if options["num_workers"]:
        options["multiprocessing_context"] = "fork"
    loader = LOADERS[kind](dataset, 16, shuffle=True, pin_memory=ON_GPU, **options)

    def after_step(step, batches):
        if trouble == "kill":
            _kill_a_worker(step, batches)
        if kind == "flatload":
            loader.state_dict()

    action = "ignore" if trouble in ("kill", "leak") else "error"
    with warnings.catch_warnings(action=action, category=flatload.FlatloadWarning):
        result = {"weights": _train(model, loader, after_step)}
    if kind == "flatload":
        stats = loader.stats()
        result |= {"replaced": stats.replacements, "died": stats.crashes, "shared": [one.path for one in stats.shared]}
    return result


class OnDevice(torch.utils.data.Dataset):
    def __init__(self):
        self.table = torch.arange(64 * 50_000, device=DEVICE).reshape(64, -1)

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return self.table[index] + 1, index


def _spawned(kind):
    seed_all()
    options = {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True}
    return LOADERS[kind](OnDevice(), 4, shuffle=True, **options)


def read_spawned(kind):
    loader = _spawned(kind)
    return [(rows.device.type, checksum(rows, indices)) for _ in range(2) for rows, indices in loader]


def kill_spawned():
    """Return the error that the death of a worker raises once it has sent tensors on the device."""
    batches = iter(_spawned("flatload"))
    next(batches)
    os.kill(batches._workers[0].pid, signal.SIGKILL)
    try:
        with warnings.catch_warnings(action="ignore"):
            for _ in batches:
                pass
    except flatload.WorkerCrashError as error:
        return str(error)
    return None


def train_as_a_rank(kills):
    """This uses torch's loader, as an unchanged script does. Its workers are forked after NCCL has started."""
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    model, dataset = torch.nn.parallel.DistributedDataParallel(_model()), Records()
    sampler = torch.utils.data.DistributedSampler(dataset)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "pin_memory": ON_GPU}
    loader = torch.utils.data.DataLoader(dataset, 16, sampler=sampler, **options)
    weights = _train(model, loader, _kill_a_worker if kills else lambda *_: None)
    os.write(1, f"weights {dist.get_rank()} {weights}\n".encode())  # In one call, so that ranks' lines don't mix.
    dist.destroy_process_group()


class Photos(torch.utils.data.Dataset):
    def __init__(self, length):
        from PIL import Image
        from torchvision.transforms import v2

        self.files = []
        for pixels in np.random.default_rng(0).integers(256, size=(64, 48, 64, 3), dtype=np.uint8):
            Image.fromarray(pixels).resize((500, 375), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
            self.files.append(file.getvalue())
        # This is as many as ImageNet has.
        self.records = [{"file": number % 64, "label": number % 1000} for number in range(1_281_167 if ON_GPU else 999)]
        self.length, self.open = length, Image.open
        steps = v2.RandomResizedCrop(224 if ON_GPU else 32), v2.RandomHorizontalFlip(), v2.PILToTensor()
        self.transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)])

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        record = self.records[index * 7919 % len(self.records)]
        return self.transform(self.open(io.BytesIO(self.files[record["file"]]))), record["label"]


def train_resnet(kind):
    """Train for two epochs, and time the second, which starts its workers afresh."""
    import torchvision

    size, steps, workers = (64, 200, min(len(os.sched_getaffinity(0)), 8)) if ON_GPU else (2, 2, 1)
    seed_all()
    model = torchvision.models.resnet50().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    options = {"num_workers": workers, "multiprocessing_context": "fork", "pin_memory": ON_GPU}
    loader = LOADERS[kind](Photos(size * steps), size, shuffle=True, **options)
    sums, footprint = [], 0
    for is_timed in (False, True):
        started = time.monotonic()
        for step, batch in enumerate(loader):
            images, labels = (tensor.to(DEVICE, non_blocking=True) for tensor in batch)
            with torch.autocast(DEVICE, enabled=ON_GPU):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            sums.append(images.view(torch.int32).sum() + labels.sum())  # A sum of integers is exact in any order.
            if not is_timed and step % 20 == 0:
                footprint = max(footprint, usage.footprint().total)
        batches = checksum(torch.stack(sums))  # This waits for the device.
    return {"batches": batches, "rate": size * steps / (time.monotonic() - started), "footprint": footprint}


if __name__ == "__main__":
    train_as_a_rank(json.loads(sys.argv[1]))
