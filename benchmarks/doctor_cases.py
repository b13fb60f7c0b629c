"""Whether the doctor names the cause in whole scripts that imitate public bug reports. They are in ../shared/cases."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import SHARED_DATA, main, table

CASES = SHARED_DATA.with_name("cases")
EXPECTED = {
    "shelf_detector": ("copy-on-write", "catalog"),
    "receipt_reader": ("worker-growth", "entries"),
    "dashcam_scenes": ("uncollected-cycles", "Video"),
    "photo_denoiser": ("kept-batches", "itertools.cycle"),
    "fruit_grader": ("pickled-dataset", "images"),
    "leaf_trainer": ("worker-pileup", "parts"),
    "speech_frames": ("native-growth", "training process"),
    "galaxy_shapes": ("healthy",),
    "product_titles": ("copy-on-write", "TITLES", "ATTRIBUTES"),
    "painting_styles": ("kept-views", "features"),
    "tissue_patches": ("open-files", "places"),
    "sports_clips": ("stalled", "lock", "__getitem__"),
    "crop_calendar": ("slow-samples", "readings"),
    "mushroom_photos": ("repeated-augmentations", "augment"),
    "kitchen_demos": ("stale-dataset", "epoch"),
    "ferry_logs": ("repeated-samples", "Crossings"),
    "drone_tracks": ("epoch-start", "connect"),
    "river_flows": ("oversubscription", "OpenBLAS"),
    "cloud_masks": ("main-growth", "figures"),
    "gripper_videos": ("native-growth", "READERS.by_path"),  # It needs PyAV.
    "recipe_language": ("main-growth", "all_preds"),
    "road_signs": ("shared-memory-full", "/dev/shm"),
}
SMALL_SHM = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
SECONDS = "60"  # One of the scripts never ends.


def diagnosis(script, launcher):
    """The cause and the culprit of the top finding, or the verdict if there is none."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        command = [sys.executable, "-m", "flatload", "doctor", "--seconds", SECONDS, "--json", file, script]
        result = subprocess.run([*launcher, *command], capture_output=True, text=True)
        if not file.exists():
            raise SystemExit(f"The doctor gave no report on {script}:\n{result.stderr}")
        report = json.loads(file.read_text())
    findings = report["findings"]
    return (findings[0]["cause"], findings[0]["culprit"]) if findings else (report["verdict"], "")


@table
def causes():
    """The doctor's top finding for each script, and the right one."""
    if not CASES.is_dir():
        raise SystemExit(f"This benchmark needs the scripts in {CASES}.")
    for name, (right_cause, *right_culprits) in EXPECTED.items():
        cause, culprit = diagnosis(CASES / f"{name}.py", SMALL_SHM * (right_cause == "shared-memory-full"))
        met = cause == right_cause and all(right in culprit for right in right_culprits)
        yield name, "", f"{cause} {culprit}", " ".join([right_cause, *right_culprits]), met


if __name__ == "__main__":
    main()
