"""Chunked arrays for the tests, under either major version of zarr."""

import numpy as np
import pytest

zarr = pytest.importorskip("zarr")

ZARR_2 = zarr.__version__.startswith("2.")
needs_zarr_3 = pytest.mark.skipif(ZARR_2, reason="zarr 2 has no sharding")


def create(store, shape, chunks, dtype, *, shards=None, **options):
    """`store` is a folder, or None for memory."""
    store = None if store is None else str(store)
    if ZARR_2:
        return zarr.create(shape, chunks=chunks, dtype=dtype, store=store, **options)
    if np.dtype(dtype).names or "order" in options:
        options["zarr_format"] = 2
    return zarr.create_array(
        {} if store is None else store, shape=shape, chunks=chunks, shards=shards, dtype=dtype, **options
    )


def numbered(shape, dtype):
    """Every element, and every field of it, is different."""
    dtype, numbers = np.dtype(dtype), np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    if not dtype.names:
        return numbers.astype(dtype)
    records = np.zeros(shape, dtype)
    for position, name in enumerate(dtype.names):
        field = records[name]
        field[...] = numbered(field.shape, int) + 1000 * position
    return records


def assert_same(got, expected):
    assert type(got) is type(expected), (got, expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (got, expected)
    np.testing.assert_array_equal(got, expected)


class Rows:
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return self.array.shape[0]

    def __getitem__(self, index):
        return self.array[index]


SCENE_FIELDS = {
    "scenes": [("frame_index_interval", "<i8", 2), ("host", "<U16"), ("start_time", "<i8"), ("end_time", "<i8")],
    "frames": [
        ("timestamp", "<i8"),
        ("agent_index_interval", "<i8", 2),
        ("traffic_light_faces_index_interval", "<i8", 2),
        ("ego_translation", "<f8", 3),
        ("ego_rotation", "<f8", (3, 3)),
    ],
    "agents": [
        ("centroid", "<f8", 2),
        ("extent", "<f4", 3),
        ("yaw", "<f4"),
        ("velocity", "<f4", 2),
        ("track_id", "<u8"),
        ("label_probabilities", "<f4", 17),
    ],
    "traffic_light_faces": [("face_id", "<U16"), ("traffic_light_id", "<U16"), ("traffic_light_face_status", "<f4", 3)],
}


def driving_scene(folder, *, frames, agents, lights):
    """A made-up scene in l5kit's layout. The agents spill into a second chunk, and the rest don't fill their first."""
    lengths = {"scenes": 1, "frames": frames, "agents": agents, "traffic_light_faces": lights}
    tables = {name: numbered((length,), SCENE_FIELDS[name]) for name, length in lengths.items()}
    rng = np.random.default_rng(0)
    for field, rows in (("agent_index_interval", agents), ("traffic_light_faces_index_interval", lights)):
        edges = [0, *np.sort(rng.integers(rows, size=frames - 1)), rows]
        tables["frames"][field] = np.column_stack([edges[:-1], edges[1:]])
    for name, table in tables.items():
        create(folder / name, table.shape, (agents * 24 // 25,), table.dtype)[:] = table
    return {name: zarr.open_array(str(folder / name), mode="r") for name in tables}


class Frames:
    """Reads a driving scene as its own toolkit does: a frame, then the agents and lights that it points to."""

    def __init__(self, arrays):
        self.arrays = arrays

    def __len__(self):
        return self.arrays["frames"].shape[0]

    def __getitem__(self, index):
        frame = self.arrays["frames"][index]
        agents = slice(*frame["agent_index_interval"].tolist())
        return {
            "host": self.arrays["scenes"][0]["host"],
            "frame": frame,
            "history": self.arrays["frames"][max(index - 10, 0) : index + 1 : 2, "ego_translation"],
            "agents": self.arrays["agents"][agents],
            "centroids": self.arrays["agents"][agents, "centroid"],
            "lights": self.arrays["traffic_light_faces"][slice(*frame["traffic_light_faces_index_interval"].tolist())],
        }


def unchanged(sample):
    return sample
