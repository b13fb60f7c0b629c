"""Each worker keeps its HDF5 datasets open, and each of those has a large chunk cache."""

import tempfile

import h5py
from common import KIB, MIB, STEPS, block, train
from torch.utils.data import DataLoader, Dataset


class Volumes(Dataset):
    def __init__(self, folder):
        self.paths, self.volumes = [f"{folder}/{number}.h5" for number in range(4)], {}
        for path in self.paths:
            with h5py.File(path, "w") as file:
                slices = file.create_dataset(
                    "slices", (STEPS, 256 * KIB), "u1", chunks=(1, 256 * KIB), compression="lzf"
                )
                for row in range(STEPS):
                    slices[row] = block(256 * KIB)

    def __len__(self):
        return 4 * STEPS

    def __getitem__(self, index):
        path = self.paths[index % 4]
        if path not in self.volumes:
            self.volumes[path] = h5py.File(path, "r", rdcc_nbytes=512 * MIB, rdcc_nslots=10_007)["slices"]
        return self.volumes[path][index // 4, :8]


with tempfile.TemporaryDirectory() as folder:
    train(DataLoader(Volumes(folder), 4, num_workers=2))
