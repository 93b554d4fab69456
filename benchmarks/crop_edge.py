"""The distance of `measure`'s crop edge from the true outline.

    python benchmarks/crop_edge.py MODEL DATA [--split test]

DATA has masks with the roles crop and drivable. A frame's error is the mean distance from the line to the nearest
boundary between those roles, as a fraction of the image's width. A frame with a boundary but no line has an infinite
error. The reverse distance, from the boundary to the line, also counts any second edge and any patch. The line is
also fitted to the true masks, which separates the error of the fit from that of the model.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from agriseg_tf import data, models
from agriseg_tf.prediction import Stream
from agriseg_tf.runtime.crop_edge import CropEdge, find_crop_edge

ROLES = "crop", "drivable"


def find_true_boundary(is_crop: np.ndarray, is_drivable: np.ndarray) -> np.ndarray:
    """Return the pixels on both sides of the boundary."""
    near_crop, near_drivable = (cv2.dilate(mask.view(np.uint8), None) > 0 for mask in (is_crop, is_drivable))
    return (is_crop & near_drivable) | (is_drivable & near_crop)


def compute_mean_distance(source: np.ndarray, target: np.ndarray) -> float:
    """Return the mean distance from the pixels of `source` to the nearest of `target`, over the image's width."""
    distances = cv2.distanceTransform((~target).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return float(distances[source].mean() / source.shape[1])


def score_edge(edge: CropEdge | None, boundary: np.ndarray) -> tuple[float, float]:
    """Return the mean distance from the line to `boundary`, and in reverse."""
    if edge is None:
        return np.inf, np.inf
    points = np.round(edge.line - 0.5).astype(np.int32)
    line = cv2.polylines(np.zeros(boundary.shape, np.uint8), [points], False, 1) > 0
    return compute_mean_distance(line, boundary), compute_mean_distance(boundary, line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--split", default="test")
    args = parser.parse_args()
    model, dataset = models.load(args.model), data.load(args.directory)
    stream = Stream(model, frame_by_frame=True)
    errors: dict[str, list[tuple[float, float]]] = {"Predictions": [], "True masks": []}
    for frame in dataset.frames(args.split):
        is_crop, is_drivable = (
            np.isin(frame.mask(), dataset.classes.get_role_indices(role)) for role in ROLES
        )
        if not (boundary := find_true_boundary(is_crop, is_drivable)).any():
            continue
        labels, confidence = stream(frame.image())[:2]
        errors["Predictions"].append(
            score_edge(find_crop_edge(labels, confidence, model.classes.roles), boundary)
        )
        true_edge = find_crop_edge(
            is_drivable.view(np.uint8), (is_crop | is_drivable).astype(np.float32), ROLES
        )
        errors["True masks"].append(score_edge(true_edge, boundary))
    for name, frame_errors in errors.items():
        forward, reverse = np.array(frame_errors).T
        print(
            f"{name}: a line in {np.isfinite(forward).sum()} of {len(forward)} frames, and {(forward < 0.01).sum()} "
            f"within 1%. Median distance {np.median(forward):.2%} of the width, in reverse {np.median(reverse):.2%}."
        )


if __name__ == "__main__":
    main()
