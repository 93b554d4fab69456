"""The time and memory of `predict` on large GeoTIFF files.

    python benchmarks/rasters.py speed MODEL ORTHOMOSAIC [--size 4096 4096]
    python benchmarks/rasters.py memory MODEL ORTHOMOSAIC [--size 4000 250000] [--valid-width 250000]

The input repeats the valid pixels of ORTHOMOSAIC, as a tiled and compressed RGBA file. `speed` needs supervision.
It compares three ways to label that input with the same network, after a warm-up:

- network: the network alone on tiles in memory, without overlap, solver or files, scaled to the input's area.
- agriseg: reading, blending, solving and writing, as `predict` does.
- supervision: `InferenceSlicer` around `predict_on_batch`, with a mask for each class in each slice, and our reader and
  writer. It is tuned with our tiles, compact masks and no NMS. `--defaults` also times its default settings.
"""

import argparse
import math
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.windows import Window

import agriseg_tf as ag
from agriseg_tf.inference.tile_network import TilePlanner
from agriseg_tf.media.raster import open_raster
from agriseg_tf.media.raster.writer import open_label_raster
from agriseg_tf.prediction import predict_files
from agriseg_tf.prediction.rasters import write_label_raster
from agriseg_tf.runtime.cover import count_labels

PATCH_LENGTH = 256


def write_mosaic(path: Path, source: Path, size: tuple[int, int], valid_width: int) -> None:
    """Repeat the fully valid patches of `source`. Columns beyond `valid_width` are transparent."""
    with open_raster(source) as raster:
        (pixels, is_valid), crs, transform = raster.read_rgb(), raster.dataset.crs, raster.dataset.transform
    pixels = np.dstack([pixels, is_valid * np.uint8(255)]).transpose(2, 0, 1)
    rows, columns = (range(0, length - PATCH_LENGTH + 1, PATCH_LENGTH) for length in is_valid.shape)
    patches = [pixels[:, y : y + PATCH_LENGTH, x : x + PATCH_LENGTH] for y in rows for x in columns]
    patches, rng = [patch for patch in patches if patch[3].all()], np.random.default_rng(0)
    options = {
        "tiled": True,
        "compress": "deflate",
        "zlevel": 1,
        "photometric": "rgb",
        "alpha": "yes",
        "bigtiff": "if_safer",
    }
    with (
        rasterio.Env(GDAL_CACHEMAX=64 << 20),
        rasterio.open(path, "w", "GTiff", size[1], size[0], 4, crs, transform, "uint8", **options) as dataset,
    ):
        for top in range(0, size[0], PATCH_LENGTH):
            for left in range(0, min(size[1], valid_width), PATCH_LENGTH):
                patch = patches[rng.integers(len(patches))][:, : size[0] - top, : size[1] - left]
                dataset.write(patch, window=Window(left, top, patch.shape[2], patch.shape[1]))


def label_with_supervision(
    model: ag.models.SegmentationModel, image: np.ndarray, **options: Any
) -> np.ndarray:
    import supervision as sv

    def detect_classes(tile: np.ndarray) -> sv.Detections:
        tile_labels = model.predict_on_batch(tile[None])[0].astype(np.uint8)
        class_ids = np.flatnonzero(count_labels(tile_labels, len(model.classes)))
        masks = tile_labels == class_ids.astype(np.uint8)[:, None, None]
        return sv.Detections(sv.mask_to_xyxy(masks), masks, np.ones(len(masks)), class_ids)

    detections, labels = (
        sv.InferenceSlicer(detect_classes, **options)(image),
        np.zeros(image.shape[:2], np.uint8),
    )
    for index, class_id in enumerate(detections.class_id):
        if options.get("compact_masks"):
            (left, top), mask = detections.mask.offsets[index], detections.mask.crop(index)
            labels[top : top + mask.shape[0], left : left + mask.shape[1]][mask] = class_id
        else:
            labels[detections.mask[index]] = class_id
    return labels


def compare_speed(
    model: ag.models.SegmentationModel, path: Path, with_defaults: bool, repeat_count: int
) -> None:
    with open_raster(path) as raster:
        image, labeler = raster.read_rgb()[0], TilePlanner(model).create_labeler(path, raster.size)
    network, overlap = labeler._network, (labeler._rows.overlap, labeler._columns.overlap)
    (height, width), labels_path = network.tile_size, path.with_name("labels.tif")
    tiles = [
        image[top : top + height, left : left + width].copy()
        for top in range(0, image.shape[0] - height + 1, height)
        for left in range(0, image.shape[1] - width + 1, width)
    ]

    def run_agriseg() -> None:
        with open_raster(path) as raster:
            write_label_raster(labels_path, raster, raster.read_rgb, labeler, model.classes)

    def prepare_supervision(tile_size: tuple[int, int], **options: Any) -> Callable[[], None]:
        tile_model = model.with_image_size(tile_size)
        label_with_supervision(tile_model, image[: tile_size[0], : tile_size[1]], **options)

        def run_supervision() -> None:
            with (
                open_raster(path) as raster,
                open_label_raster(labels_path, raster, model.classes) as write_labels,
            ):
                labels = label_with_supervision(tile_model, raster.read_rgb()[0], **options)
                write_labels((slice(0, raster.size[0]), slice(0, raster.size[1])), labels)

        return run_supervision

    methods: dict[str, Callable[[], object]] = {
        "network": lambda: [network.compute_terms(tile)["unary"].shape for tile in tiles],
        "agriseg": run_agriseg,
        "supervision, tuned": prepare_supervision(
            (height, width),
            slice_wh=(width, height),
            overlap_wh=overlap[::-1],
            overlap_filter="none",
            compact_masks=True,
        ),
    }
    if with_defaults:
        methods["supervision, defaults"] = prepare_supervision((640, 640))
    run_agriseg()
    print(f"{image.shape[0]}x{image.shape[1]} in tiles of {height}x{width}, overlap {overlap}")
    area_ratio = math.prod(image.shape[:2]) / (len(tiles) * height * width)
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(repeat_count):
        for name, run_method in methods.items():
            start = time.perf_counter()
            run_method()
            times[name].append((time.perf_counter() - start) * (area_ratio if name == "network" else 1))
    for name, seconds in times.items():
        print(f"{name:24}{np.median(seconds):8.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=("speed", "memory"))
    parser.add_argument("model")
    parser.add_argument("orthomosaic", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(4096, 4096), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--valid-width", type=int, help="the columns beyond this are transparent")
    parser.add_argument(
        "--defaults", action="store_true", help="also time supervision's defaults, which need gigabytes"
    )
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model = ag.models.load(args.model)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "mosaic.tif")
        write_mosaic(path, args.orthomosaic, args.size, args.valid_width or args.size[1])
        if args.mode == "speed":
            compare_speed(model, path, args.defaults, args.repeats)
            return
        start = time.process_time()
        summary = predict_files(model, path, Path(directory, "labels"))
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(
            f"{time.process_time() - start:.1f} CPU s, peak memory {peak_gigabytes:.2f} GB, errors: {summary.errors}"
        )


if __name__ == "__main__":
    main()
