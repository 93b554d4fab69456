"""Recall and distance error of `measure`'s obstacles on KITTI's object set.

    python benchmarks/obstacles.py KITTI [--model farm]

KITTI is a directory with image_2, calib and label_2. The objects are the unoccluded people and cars within 25 m that
are at most 15% truncated, which is KITTI's limit for "easy". An object is found if the box of a region of its class
covers half of its box. Its true distance is that of the nearest point of its 3D box's footprint.
"""

import argparse
import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from agriseg_tf import models
from agriseg_tf.camera import Camera, Mount
from agriseg_tf.camera.frame_geometry import create_measurer
from agriseg_tf.data import read_image
from agriseg_tf.prediction import Stream

CLASS_NAMES = {"Pedestrian": "person", "Person_sitting": "person", "Car": "vehicle", "Van": "vehicle"}
CAMERA_HEIGHT, MAX_DISTANCE, MAX_TRUNCATION = 1.65, 25, 0.15


def read_calibration(path: Path, size: tuple[int, int]) -> tuple[Camera, Mount]:
    """Return the left color camera, in the frame of the labels."""
    line = next(line for line in path.read_text().splitlines() if line.startswith("P2:"))
    matrix = np.array(line.split()[1:], float).reshape(3, 4)
    camera = Camera(size, (matrix[0, 0], matrix[1, 1]), (matrix[0, 2], matrix[1, 2]), (), "pinhole")
    return camera, Mount(CAMERA_HEIGHT, y=matrix[0, 3] / matrix[0, 0])


def read_objects(path: Path) -> Iterator[tuple[str, np.ndarray, float]]:
    """Yield the class, box and nearest distance of each object that is scored."""
    for kind, *fields in map(str.split, path.read_text().splitlines()):
        truncation, occlusion, _, *box, _, width, length, x, _, z, angle = map(float, fields)
        along, across = x * math.cos(angle) - z * math.sin(angle), x * math.sin(angle) + z * math.cos(angle)
        distance = math.hypot(max(abs(along) - length / 2, 0), max(abs(across) - width / 2, 0))
        if (
            kind in CLASS_NAMES
            and not occlusion
            and truncation <= MAX_TRUNCATION
            and distance <= MAX_DISTANCE
        ):
            yield CLASS_NAMES[kind], np.array(box), distance


def compute_coverage(box: np.ndarray, covering_box: list[int]) -> float:
    """Return the fraction of `box` that lies in `covering_box`."""
    extents = np.minimum(box[2:], covering_box[2:]) - np.maximum(box[:2], covering_box[:2])
    return float(extents.clip(0).prod() / (box[2:] - box[:2]).prod())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="farm")
    args = parser.parse_args()
    model = models.load(args.model)
    stream = Stream(model, frame_by_frame=True)
    errors, object_count, durations = [], 0, []
    for path in sorted((args.directory / "image_2").iterdir()):
        if not (objects := list(read_objects(args.directory / "label_2" / f"{path.stem}.txt"))):
            continue
        result = stream(read_image(path))
        calibration = read_calibration(args.directory / "calib" / f"{path.stem}.txt", result.labels.shape)
        measurer = create_measurer(model.classes.names, model.classes.roles, *calibration)
        start = time.thread_time()
        obstacles = measurer.measure(result, ["obstacles"])["obstacles"]
        durations.append(time.thread_time() - start)
        for name, box, distance in objects:
            object_count += 1
            candidates = [entry for entry in obstacles if entry["class"] == name and entry["x"] is not None]
            match = max(candidates, key=lambda entry: compute_coverage(box, entry["box"]), default=None)
            if match is None or compute_coverage(box, match["box"]) < 0.5:
                print(f"{path.stem} {name} at {distance:.1f} m: missed")
                continue
            errors.append(math.hypot(match["x"], match["y"]) / distance - 1)
            print(f"{path.stem} {name} at {distance:.1f} m: {errors[-1]:+.1%}")
    print(f"Found {len(errors)} of {object_count}. Median distance error: {np.median(np.abs(errors)):.1%}.")
    print(f"Median time of `measure`: {1000 * np.median(durations):.1f} ms.")


if __name__ == "__main__":
    main()
