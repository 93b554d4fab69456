"""The agreement and speed of a model's exports, compared with `predict`.

    python benchmarks/export.py MODEL DATA [--formats savedmodel onnx litert] [--frames 60] [--size 320x640]

Each export is scored on evenly spaced frames of `test`. The SavedModel gets them at their original size, and ONNX and
LiteRT at `--size`. Times are medians over single frames, from uint8 pixels to labels of the same size, on all cores.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import agriseg_tf as ag
from agriseg_cli.arguments import parse_size
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.export import litert_file, onnx_file, saved_model
from agriseg_tf.export.representative_data import ExportSample
from agriseg_tf.metrics.confusion import compute_class_scores, compute_confusion_matrix

FORMAT_MODULES = {"savedmodel": saved_model, "onnx": onnx_file, "litert": litert_file}
# Runtimes alternate in blocks of frames, so that one's idle threads have stopped spinning while the other is timed.
BLOCK_SIZE = 10


def time_functions(
    functions: list[Callable], images: list[np.ndarray]
) -> tuple[list[list[np.ndarray]], np.ndarray]:
    """Return each function's labels for all images, and its median seconds."""
    labels, durations = [[] for _ in functions], [[] for _ in functions]
    for block_start in range(0, len(images), BLOCK_SIZE):
        for index, label_frame in enumerate(functions):
            for image in images[block_start : block_start + BLOCK_SIZE]:
                start = time.perf_counter()
                labels[index].append(label_frame(image))
                durations[index].append(time.perf_counter() - start)
    return labels, np.median(durations, 1)


def compute_ious(masks: list[np.ndarray], labels: list[np.ndarray], class_count: int) -> np.ndarray:
    counts = sum(compute_confusion_matrix(*pair, class_count) for pair in zip(masks, labels, strict=True))
    return 100 * compute_class_scores(counts)["iou"].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--formats", nargs="+", choices=FORMAT_MODULES, default=list(FORMAT_MODULES))
    parser.add_argument("--frames", type=int, default=60)
    parser.add_argument("--size", type=parse_size, default=(320, 640))
    parser.add_argument("--split", default="test")
    parser.add_argument("--exports", help="a directory that keeps the exports for the next run")
    args = parser.parse_args()

    model, data = ag.models.load(args.model), ag.data.load(args.data)
    originals = [
        ExportSample(frame.image(), frame.mask())
        for frame in sample_evenly(data.frames(args.split), args.frames)
    ]
    print(
        "| Format | Size | Same label | mIoU, predict → export | Worst class | Time / predict's | Frames/s |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in args.formats:
        size = None if name == "savedmodel" else args.size
        samples = [sample.resize_to(size) if size else sample for sample in originals]
        images, masks = map(list, zip(*samples, strict=True))
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(args.exports or temporary_directory)
            if not (path := directory / getattr(FORMAT_MODULES[name], "FILE", "1")).exists():
                ag.export.export(model, directory, name, samples=data, size=size, corrected=True)
            functions = [
                lambda image: model.predict_on_batch(image[None])[0],
                FORMAT_MODULES[name].load_label_function(path),
            ]
            (expected, actual), (predict_seconds, export_seconds) = time_functions(functions, images)
        agreement = ag.export.AgreementStats(model.classes, zip(expected, actual, strict=True)).pixels
        predict_ious, export_ious = (
            compute_ious(masks, labels, len(model.classes)) for labels in (expected, actual)
        )
        print(
            f"| {name} | {'×'.join(map(str, images[0].shape[:2]))} | {100 * agreement:.2f}% "
            f"| {np.nanmean(predict_ious):.2f} → {np.nanmean(export_ious):.2f} "
            f"| {np.nanmin(export_ious - predict_ious):+.2f} "
            f"| {export_seconds / predict_seconds:.2f} | {1 / export_seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
