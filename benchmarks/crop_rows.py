"""Accuracy, false detections and time of `Segmenter.measure(result, ["rows"])`.

    agriseg export plants -o EXPORT --format onnx --samples DATA/crbd/val/images
    python benchmarks/crop_rows.py EXPORT DATA [--split val]

DATA contains crbd, strawberry and ycor. The baseline is the same row finder on excess green.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from agriseg_cli.startup import import_library

import_library()
from agriseg_tf.data import read_image  # noqa: E402
from agriseg_tf.io.paths import list_files  # noqa: E402
from agriseg_tf.runtime.crop_rows import find_crop_rows  # noqa: E402
from agriseg_tf.runtime.segmenter import Segmenter  # noqa: E402


def compute_crda(lines: np.ndarray | None, ground_truth: np.ndarray, size: tuple[int, ...]) -> float:
    """Return the score of Vidović et al. for the three detected rows nearest to the image's center, from 0 to 100.

    Args:
        lines: The detected rows. Missing rows, and pixel rows that they do not reach, score 0.
        ground_truth: For each of the last pixel rows, one crop row's offset from the center, and the spacing.
        size: The image's (height, width).
    """
    if lines is None or len(lines) < 3:
        return 0.0
    center, (offset, spacing) = size[1] / 2, ground_truth.T
    y = np.arange(size[0] - len(ground_truth), size[0]) + 0.5
    middle = np.abs(lines[:, 0, 0] - center).argmin().clip(1, len(lines) - 2)
    x = [
        np.interp(y, line[::-1, 1], line[::-1, 0], np.inf, np.inf) for line in lines[middle - 1 : middle + 2]
    ]
    row_indices = np.arange(-3, 4)[:, None, None] + np.arange(-1, 2)[:, None]
    errors = (x - (center + offset + row_indices * spacing)) / (0.1 * spacing)
    return 100 * float((1 - errors**2).clip(0).mean((1, 2)).max())


def find_rows_in_excess_green(image: np.ndarray) -> np.ndarray | None:
    green = image.astype(np.float32) @ np.float32([-1, 2, -1])
    rows = find_crop_rows(1 / (1 + np.exp(-2 * (green - green.mean()) / (green.std() + 1e-6))))
    return rows.lines if rows else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="val", choices=["val", "test"])
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    segmenter = Segmenter(args.export, frame_by_frame=True, threads=args.threads)
    seconds = []

    def find_rows(image: np.ndarray) -> np.ndarray | None:
        start = time.process_time()
        result = segmenter(image)
        middle = time.process_time()
        rows = segmenter.measure(result, ["rows"])["rows"]
        seconds.append((middle - start, time.process_time() - middle))
        return np.array(rows["lines"]) if rows else None

    finders = {"plants": find_rows, "excess green": find_rows_in_excess_green}
    paths = list_files(args.data / "crbd" / args.split / "images")
    for name, finder in finders.items():
        scores = []
        for path in paths:
            image, ground_truth = read_image(path), np.loadtxt(path.parents[1] / f"rows/{path.stem}.txt")
            scores.append(compute_crda(finder(image), ground_truth, image.shape))
        print(f"crbd {args.split}, {name}: CRDA {np.mean(scores):.1f}, median {np.median(scores):.1f}")
    segmentation_ms, rows_ms = 1000 * np.median(seconds, axis=0)
    print(f"CPU time per frame: {segmentation_ms:.1f} ms for the labels, {rows_ms:.1f} ms for the rows")

    for directory in (f"strawberry/{args.split}", "ycor/val"):
        images = [read_image(path) for path in list_files(args.data / directory / "images")]
        for name, finder in finders.items():
            count = sum(finder(image) is not None for image in images)
            print(f"{directory}, {name}: rows in {count} of {len(images)} frames")


if __name__ == "__main__":
    main()
