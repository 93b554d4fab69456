"""Labeling GeoTIFF files in tiles."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from agriseg_tf import plot
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.errors import DataError
from agriseg_tf.inference.tile_network import TilePlanner
from agriseg_tf.inference.tiling import RegionReader, TiledLabeler
from agriseg_tf.io.input_tracker import InputTracker
from agriseg_tf.io.output_directory import OutputDirectory
from agriseg_tf.media.band_files import read_raster_bands
from agriseg_tf.media.images import write_image
from agriseg_tf.media.raster import list_raster_sidecars, open_raster
from agriseg_tf.models import SegmentationModel
from agriseg_tf.prediction.jobs import RasterJob
from agriseg_tf.prediction.measurements import MeasurementWriter
from agriseg_tf.runtime.cover import count_labels

if TYPE_CHECKING:
    from agriseg_tf.media.raster.reader import RasterReader

_MAX_OVERLAY_LENGTH = 4096


def label_rasters(
    model: SegmentationModel,
    planner: TilePlanner,
    jobs: Sequence[RasterJob],
    output: OutputDirectory,
    input_tracker: InputTracker,
    errors: list[str],
    *,
    overlay: bool,
    before_write: Callable[[], None],
    measurement_writer: MeasurementWriter,
) -> int:
    """Label GeoTIFF files into `output`, each in one transaction. The arguments are as for `label_images`.

    Returns:
        The number of files labeled.
    """
    labeled_count = 0
    for job in jobs:
        files = job.band_files or {"": job.path}
        input_tracker.mark_used(
            *(sidecar for path in files.values() for sidecar in list_raster_sidecars(path))
        )
        labels_name, _, overlay_name = job.output_names
        try:
            with ExitStack() as stack:
                rasters = {pattern: stack.enter_context(open_raster(path)) for pattern, path in files.items()}
                staging = stack.enter_context(output.replace_atomically(*job.output_names))
                raster = next(iter(rasters.values()))
                read_region = (
                    partial(read_raster_bands, rasters, model.bands) if model.bands else raster.read_rgb
                )
                # An unsupported raster fails here, before the model is traced.
                pixel, _ = read_region((slice(0, 1), slice(0, 1)))
                if not model.bands:
                    raster.report_unused_bands(input_tracker.mark_skipped)
                labeler = planner.create_labeler(
                    job.path, raster.size, raster.ground_resolution, pixel.nbytes
                )
                counts = write_label_raster(
                    staging / labels_name, raster, read_region, labeler, model.classes
                )
                if overlay:
                    _write_overlay(staging / overlay_name, raster, read_region, staging / labels_name, model)
                measurements = _measure_cover(counts, raster, model.classes)
                before_write()
        except DataError as error:
            errors.append(str(error))
            continue
        if measurement_writer.names:
            measurement_writer.write_record(job.path.name, labels_name, None, measurements)
        labeled_count += 1
    return labeled_count


def write_label_raster(
    path: Path, raster: RasterReader, read_region: RegionReader, labeler: TiledLabeler, classes: ClassSet
) -> np.ndarray:
    """Label the pixels from `read_region` into the GeoTIFF `path`, and return each class's pixel count."""
    from agriseg_tf.media.raster.writer import open_label_raster

    counts, pixel_count = np.zeros(len(classes), np.int64), math.prod(raster.size)
    with (
        open_label_raster(path, raster, classes) as write_labels,
        tqdm(
            None, raster.path.name, pixel_count, False, delay=1, disable=None, unit="px", unit_scale=True
        ) as progress,
        # The reading thread must end before the raster is closed.
        closing(labeler.label_regions(read_region)) as regions,
    ):
        for region, labels in regions:
            if labels.size and labels.min() != VOID:
                write_labels(region, labels)
                counts += count_labels(labels, len(classes))
            progress.update(labels.size)
    return counts


def _measure_cover(counts: np.ndarray, raster: RasterReader, classes: ClassSet) -> dict[str, Any]:
    """Return each class's fraction of the valid pixels, and its area in the square of the CRS's unit."""
    crs, transform = raster.dataset.crs, raster.dataset.transform
    fractions, areas = counts / max(counts.sum(), 1), counts * abs(transform.determinant)
    return {
        "cover": dict(zip(classes.names, fractions.round(6).tolist(), strict=True)),
        "cover_area": None
        if transform.is_identity
        else dict(zip(classes.names, areas.tolist(), strict=True)),
        "unit": crs.units_factor[0] if crs else None,
    }


def _write_overlay(
    path: Path,
    raster: RasterReader,
    read_region: Callable[..., tuple[np.ndarray, np.ndarray]],
    labels_path: Path,
    model: SegmentationModel,
) -> None:
    # Raw bands take 4 bytes each, and their normalization makes several copies.
    classes, size = model.classes, raster.get_reduced_size(_MAX_OVERLAY_LENGTH // (2 if model.bands else 1))
    with open_raster(labels_path) as label_raster:
        ids, _ = label_raster.read_bands([1], size=size)
    indices = np.full(np.iinfo(ids.dtype).max + 1, VOID, np.uint8)
    indices[list(classes.ids)] = range(len(classes))
    image, is_valid = read_region(size=size)
    image = model.bands.render_view(image) if model.bands else image
    image[~is_valid] = 0
    write_image(path, plot.paint(image, indices[ids[..., 0]], classes, legend=True), durable=False)
