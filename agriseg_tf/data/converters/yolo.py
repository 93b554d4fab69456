"""Ultralytics' YOLO segmentation format: a text file of normalized polygons for each image."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data.converters.contours import trace_polygons
from agriseg_tf.data.converters.writer import ConvertedFrame, FormatWriter
from agriseg_tf.data.importers.rasterization import Shape, encode_polygons, rasterize_shapes
from agriseg_tf.data.masks import apply_lookup_table, count_values


class PolygonLoss(NamedTuple):
    """The number of a mask's pixels with each value from 0 to 255, and the number that its polygons change."""

    pixel_counts: np.ndarray
    changed_counts: np.ndarray


class YoloWriter(FormatWriter[PolygonLoss]):
    """Writes `labels/SPLIT/STEM.txt` and `data.yaml`, and measures the pixels that the polygons change.

    Args:
        tolerance: The distance in pixels by which simplification may move an outline.
    """

    def __init__(self, directory: Path, classes: ClassSet, tolerance: float = 0) -> None:
        super().__init__(directory, classes)
        self._tolerance = tolerance

    def write_frame(self, frame: ConvertedFrame, mask: np.ndarray) -> PolygonLoss:
        pixel_counts, lines, shapes = count_values(mask), [], []
        for class_index in np.flatnonzero(pixel_counts[:VOID]).tolist():
            for polygon in trace_polygons(mask == class_index, self._tolerance):
                coordinates = (polygon / frame.size[::-1]).round(6).ravel()
                lines.append(
                    f"{class_index}" + " %.6f" * len(coordinates) % tuple(coordinates.tolist()) + "\n"
                )
                shapes.append(Shape(str(class_index), partial(encode_polygons, [coordinates], extent=(1, 1))))
        path = self.directory / "labels" / frame.split / f"{frame.stem}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(lines), "ascii")
        raster = rasterize_shapes(shapes, frame.size, has_z_order=False)
        lookup_table = np.array([VOID, *(int(shape.class_name) for shape in raster.shapes)], np.uint8)
        is_changed = apply_lookup_table(lookup_table, raster.codes) != mask
        return PolygonLoss(pixel_counts, np.bincount(mask[is_changed], minlength=256))

    def write_index(self, frames: Sequence[tuple[ConvertedFrame, PolygonLoss]]) -> list[str]:
        directories = {frame.split: f"images/{frame.split}" for frame, _ in frames}
        # Ultralytics requires both "train" and "val".
        train = directories.get("train") or next(iter(directories.values()))
        config: dict[str, object] = {"train": train, "val": directories.get("val", train)}
        if "test" in directories:
            config["test"] = directories["test"]
        config["names"] = dict(enumerate(self.classes.names))
        (self.directory / "data.yaml").write_text(
            yaml.safe_dump(config, allow_unicode=True, sort_keys=False), "utf-8"
        )

        pixel_counts = sum((loss.pixel_counts for _, loss in frames), np.zeros(256, np.int64))
        changed_counts = sum((loss.changed_counts for _, loss in frames), np.zeros(256, np.int64))
        total, changed = pixel_counts.sum(), changed_counts.sum()
        notes = [f"The polygons change {changed:,} of {total:,} pixels ({changed / total:.3%})."]
        class_losses = (changed_counts / np.maximum(pixel_counts, 1))[: len(self.classes)]
        if class_losses.any():
            notes[0] += (
                f" Class '{self.classes.names[class_losses.argmax()]}' loses most: {class_losses.max():.1%}."
            )
        if pixel_counts[VOID]:
            notes.append(
                f"YOLO has no void, so {pixel_counts[VOID] / total:.1%} of the pixels are uncovered, and Ultralytics "
                "trains on them as background."
            )
        if "val" not in directories:
            notes.append("There is no val split, so data.yaml uses the training images for validation.")
        return notes
