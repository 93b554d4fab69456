"""The speed and accuracy of `farm` in int8 at a small working size, through the ONNX runner.

    python benchmarks/quantization.py DATA WORK [--steps export accuracy speed] [--image-size 252x336]

DATA holds the datasets `camvid` and `outdoor_test`. The step `export` writes the exports into WORK, with the
bundled models' sample frames. `accuracy` scores `outdoor_test`, or `--score DATASET SPLIT`.

`speed` runs each export on 30 consecutive 360×480 frames of CamVid's `val`, with temporal smoothing, on all cores.
The exports alternate in blocks of frames, and times are medians. The baseline is the `fast` backbone at 352×480.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import agriseg_tf as ag
from agriseg_cli.arguments import parse_size
from agriseg_tf.classes import VOID
from agriseg_tf.runtime import Segmenter

BASELINE, BASELINE_SIZE = "fast-float32", (352, 480)
FARM_EXPORTS = "farm-int8", "farm-float32"
FRAME_COUNT, BLOCK_SIZE = 30, 5


def write_exports(work_directory: Path, image_size: tuple[int, int]) -> None:
    ag.models.load("offroad").export(
        work_directory / BASELINE, "onnx", image_size=BASELINE_SIZE, overwrite=True
    )
    farm = ag.models.load("farm", image_size=image_size)
    for name in FARM_EXPORTS:
        farm.export(work_directory / name, "onnx", precision=name.partition("-")[2], overwrite=True)


def print_accuracy(directories: list[Path], dataset_directory: Path, split: str) -> None:
    dataset = ag.data.load(dataset_directory, record=False)
    print("| Export | mIoU | People's pixels found | Called ground |\n|---|--:|--:|--:|")
    for directory in directories:
        segmenter = Segmenter(directory, frame_by_frame=True, threads=1)
        names = [entry["name"] for entry in segmenter.classes]
        model_indices = np.array([names.index(name) for name in dataset.classes.names])
        counts = np.zeros((len(names), len(names)), int)
        for frame in dataset.frames(split):
            mask, labels = frame.mask(), segmenter(frame.image()).labels
            pairs = model_indices[mask[mask != VOID]] * len(names) + labels[mask != VOID]
            counts += np.bincount(pairs, minlength=counts.size).reshape(counts.shape)
        unions = counts.sum(0) + counts.sum(1) - np.diag(counts)
        mean_iou = np.mean(np.diag(counts)[model_indices] / unions[model_indices])
        person = names.index("person")
        fractions = counts[person] / counts[person].sum()
        ground = fractions[[entry["role"] in ("drivable", "crop") for entry in segmenter.classes]].sum()
        print(
            f"| {directory.name} | {100 * mean_iou:.1f} | {fractions[person]:.1%} | {ground:.2%} |",
            flush=True,
        )


def print_speed(directories: list[Path], video_directory: Path) -> None:
    frames = [ag.data.read_image(path) for path in sorted(video_directory.iterdir())[:FRAME_COUNT]]
    segmenters, durations = list(map(Segmenter, directories)), [[] for _ in directories]
    for block_start in range(0, len(frames), BLOCK_SIZE):
        for segmenter, seconds in zip(segmenters, durations, strict=True):
            for index, frame in enumerate(frames[block_start : block_start + BLOCK_SIZE], block_start):
                start = time.perf_counter()
                segmenter(frame, index / 15)
                seconds.append(time.perf_counter() - start)
    medians = np.median(durations, 1)
    print("| Export | ms a frame | Frames a second | Time / baseline |\n|---|--:|--:|--:|")
    for directory, median in zip(directories, medians, strict=True):
        print(f"| {directory.name} | {1000 * median:.1f} | {1 / median:.1f} | {median / medians[0]:.2f} |")


def main() -> None:
    steps = "export", "accuracy", "speed"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", nargs="+", choices=steps, default=steps)
    parser.add_argument("--image-size", type=parse_size, default=(252, 336))
    parser.add_argument("--score", nargs=2, metavar=("DATASET", "SPLIT"), default=("outdoor_test", "test"))
    args = parser.parse_args()

    if "export" in args.steps:
        write_exports(args.work, args.image_size)
    directories = [args.work / name for name in FARM_EXPORTS if (args.work / name).exists()]
    if "accuracy" in args.steps:
        print_accuracy(directories, args.data / args.score[0], args.score[1])
    if "speed" in args.steps:
        print_speed([args.work / BASELINE, *directories], args.data / "camvid/val/images")


if __name__ == "__main__":
    main()
