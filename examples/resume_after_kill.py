"""A training run is killed in its second epoch, resumes from a checkpoint, and ends where an unbroken run does.

python examples/resume_after_kill.py
"""

import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import torch

import flatload


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return index / 400 + torch.randn(1), torch.tensor([index / 200])


def train(checkpoint, die_at=None):
    torch.manual_seed(0)
    model, step = torch.nn.Linear(1, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = flatload.DataLoader(Noisy(), batch_size=8, shuffle=True, num_workers=2)
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        step = saved["step"]
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        torch.set_rng_state(saved["random"])  # The loader leaves the global generators to you.

    while step < 3 * len(loader):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            step += 1
            if step % 10 == 0:
                state = {"model": model.state_dict(), "loader": loader.state_dict(), "random": torch.get_rng_state()}
                torch.save({"step": step, **state}, checkpoint.with_suffix(".part"))
                checkpoint.with_suffix(".part").replace(checkpoint)
            if step == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
    return model.weight.item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        doomed = multiprocessing.Process(target=train, args=(Path(folder) / "killed.pt", 77))
        doomed.start()
        doomed.join()
        resumed, unbroken = train(Path(folder) / "killed.pt"), train(Path(folder) / "unbroken.pt")
    print(f"exit code {doomed.exitcode}; resumed {resumed}, unbroken {unbroken}; identical: {resumed == unbroken}")
