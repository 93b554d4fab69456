"""Compute the accuracy figures on the bundled models' cards.

    python benchmarks/bundled.py DATA --model farm [--image-size 252x336] [--sets fields outdoor_test]
    python benchmarks/bundled.py DATA --model offroad
    python benchmarks/bundled.py DATA --model plants --vegann VEGANN

DATA contains the dataset directories, and VEGANN contains VegAnn_dataset.csv. No model was trained on a scored image.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import agriseg_tf as ag
from agriseg_cli.arguments import parse_size
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.mapping import join
from agriseg_tf.metrics import Report
from agriseg_tf.metrics.object_metrics import OBJECT_SIZES


class Benchmark(NamedTuple):
    """A split of a dataset, of which one frame in `frame_step` is scored after `mapping` renames its classes."""

    split: str
    frame_step: int = 1
    mapping: dict[str, str] | None = None


BENCHMARKS = {
    "outdoor": Benchmark("val"),
    "outdoor_test": Benchmark("test"),
    "ycor": Benchmark("val"),
    "camvid": Benchmark("test", 4, {"pedestrian": "person"}),
    "soy": Benchmark("test", 1, dict.fromkeys(("soy", "amaranth", "grass weed"), "plant")),
}
DEFAULT_SETS = {
    "farm": ["fields", "outdoor_test"],
    "offroad": ["fields", "outdoor_test", "ycor"],
    "plants": ["soy"],
}
#: Model-labelled boxes that each lie inside one class. Coordinates are percentages of each side.
FIELD_BOXES_FILE = Path(__file__).with_name("fields_val_boxes.csv")


def predict_labels(model: ag.models.SegmentationModel, image: np.ndarray) -> np.ndarray:
    return model.predict_on_batch(image[None])[0].astype(np.uint8)


def measure_field_boxes(model: ag.models.SegmentationModel, root: Path) -> dict[str, np.ndarray]:
    """Return for each true class the fraction of each box's pixels in each predicted class, shape (boxes, L)."""
    boxes_by_image, fractions = defaultdict(list), defaultdict(list)
    with FIELD_BOXES_FILE.open(encoding="utf-8") as file:
        for box in csv.DictReader(file):
            boxes_by_image[box["image"]].append(box)
    for name, boxes in boxes_by_image.items():
        labels = predict_labels(model, ag.data.read_image(root / "val" / f"{name}.jpg"))
        for box in boxes:
            percentages = [int(box[side]) for side in ("top", "bottom", "left", "right")]
            top, bottom, left, right = percentages * np.repeat(labels.shape, 2) // 100
            counts = np.bincount(labels[top:bottom, left:right].ravel(), minlength=len(model.classes))
            fractions[box["class"]].append(counts / counts.sum())
    return {name: np.array(rows) for name, rows in sorted(fractions.items())}


def print_field_scores(model: ag.models.SegmentationModel, root: Path) -> None:
    """Print the predicted classes inside the boxes of each true class. Every box has the same weight."""
    print("fields val")
    for name, rows in measure_field_boxes(model, root).items():
        means = rows.mean(0)
        largest = ", ".join(
            f"{model.classes.names[index]} {means[index]:.1%}" for index in np.argsort(-means)[:3]
        )
        drivable = means[list(model.classes.get_role_indices("drivable"))].sum()
        print(f"  {name}, {len(rows)} boxes: {largest}; drivable {drivable:.1%}")


def print_dataset_scores(model: ag.models.SegmentationModel, root: Path) -> None:
    """Print the IoU of each class, and how well people and animals are found."""
    split, frame_step, mapping = BENCHMARKS[root.name]
    data = ag.data.load(root, record=False)
    frames = data.frames(split)[::frame_step]
    # Pixels of a class that the model lacks become void.
    lookup_table = join(data.classes.names, model.classes.names, mapping).lookup_table
    pairs = ((lookup_table[frame.mask()], predict_labels(model, frame.image())) for frame in frames)
    report = Report(model.classes, pairs)
    print(f"{root.name} {split}, {len(frames)} frames")
    if (lookup_table[: len(data.classes)] != VOID).all():
        print(f"  mIoU: {100 * report.mean_iou:.1f}")
    ious = zip(model.classes.names, report.per_class["iou"], strict=True)
    print("  IoU: " + ", ".join(f"{name} {100 * iou:.1f}" for name, iou in ious if iou >= 0))
    _print_living_scores(model.classes, report)


def _print_living_scores(classes: ClassSet, report: Report) -> None:
    living, ground = (
        list(classes.get_role_indices("living")),
        list(classes.get_role_indices("drivable", "crop")),
    )
    confusion = report.confusion
    for index in living:
        if total := confusion[index].sum():
            sizes = zip(OBJECT_SIZES, report.objects[index], strict=True)
            print(
                f"  {classes.names[index]}: {confusion[index, index] / total:.1%} of pixels found, "
                f"{confusion[index, ground].sum() / total:.2%} called ground; "
                + ", ".join(f"{found} of {count} {size}" for size, (count, found) in sizes)
            )
    if total := confusion[living].sum():
        print(f"  people and animals called ground: {confusion[np.ix_(living, ground)].sum() / total:.2%}")
    elif living:
        print(f"  pixels called person or animal: {confusion[:, living].sum() / confusion.sum():.2%}")


def compute_plant_iou(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """Return the IoU over all pixels of (true, predicted) boolean masks, as VegAnn's authors compute it."""
    counts = [(np.sum(true & predicted), np.sum(true | predicted)) for true, predicted in pairs]
    intersection, union = np.sum(counts, 0)
    return intersection / union


def print_vegann_scores(model: ag.models.SegmentationModel, root: Path) -> None:
    """Print the plant IoU on the test set of VegAnn's first official split."""
    with (root / "VegAnn_dataset.csv").open(encoding="utf-8") as file:
        names = [row["Name"] for row in csv.DictReader(file, delimiter=";") if row["TVT-split1"] == "Test"]
    plant_index = model.classes.names.index("plant")
    iou = compute_plant_iou(
        (
            ag.data.read_image(root / "annotations_original" / name)[..., 0] > 127,
            predict_labels(model, ag.data.read_image(root / "images" / name)) == plant_index,
        )
        for name in names
    )
    print(f"VegAnn test, {len(names)} images\n  plant IoU: {100 * iou:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True, help="a bundled model, or with --sets any model file")
    parser.add_argument("--sets", nargs="*", choices=["fields", *BENCHMARKS])
    parser.add_argument("--image-size", type=parse_size)
    parser.add_argument("--vegann", type=Path)
    args = parser.parse_args()
    if args.sets is None and args.model not in DEFAULT_SETS:
        parser.error(f"--sets is required unless --model is one of: {', '.join(DEFAULT_SETS)}")
    model = ag.models.load(args.model, image_size=args.image_size)
    for name in DEFAULT_SETS[args.model] if args.sets is None else args.sets:
        (print_field_scores if name == "fields" else print_dataset_scores)(model, args.data / name)
    if args.vegann:
        print_vegann_scores(model, args.vegann)


if __name__ == "__main__":
    main()
