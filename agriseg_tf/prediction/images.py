"""Labeling image files."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from agriseg_tf import plot
from agriseg_tf.classes import ClassSet
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.data.masks import write_mask
from agriseg_tf.errors import DataError
from agriseg_tf.inference.divmbest import disagreement
from agriseg_tf.inference.predictor import Prediction, Predictor
from agriseg_tf.inference.tile_network import TilePlanner, get_working_scale, is_shrunk_excessively
from agriseg_tf.io.input_tracker import InputTracker
from agriseg_tf.io.output_directory import OutputDirectory
from agriseg_tf.media.band_files import read_band_image
from agriseg_tf.media.images import read_image, write_image
from agriseg_tf.models import SegmentationModel
from agriseg_tf.models.diverse_solutions import check_label_count
from agriseg_tf.prediction.jobs import ImageJob
from agriseg_tf.prediction.measurements import MeasurementWriter, render_overlay


class _ImageResult(NamedTuple):
    job: ImageJob
    image: np.ndarray
    labelings: np.ndarray
    confidence: np.ndarray


def label_images(
    model: SegmentationModel,
    jobs: Sequence[ImageJob],
    output: OutputDirectory,
    input_tracker: InputTracker,
    errors: list[str],
    *,
    overlay: bool,
    alternatives: int | None,
    before_write: Callable[[], None],
    measurement_writer: MeasurementWriter,
    planner: TilePlanner | None,
    warnings: list[str],
) -> int:
    """Label images into `output`. Reading and writing run in separate threads, in parallel with the model.

    Args:
        errors: Gets a message for each image that cannot be read.
        overlay, alternatives: As for `predict_files`.
        before_write: Is called before each image's files are written.
        measurement_writer: Gets a line for each image.
        planner: If set, images are labeled in tiles.
        warnings: Gets a message if images are shrunk much more than the training frames were.

    Returns:
        The number of images labeled.
    """

    shrunk_images: list[tuple[Path, float]] = []

    def read_input(job: ImageJob) -> tuple[ImageJob, np.ndarray] | None:
        try:
            if model.bands and job.band_files:
                image = read_band_image(job.band_files, model.bands)
            else:
                image = read_image(job.path, input_tracker.mark_skipped)
            if alternatives:
                check_label_count(alternatives, image.shape[0] * image.shape[1], job.path)
            if camera := job.camera or job.frame_camera:
                camera.check_size(image.shape[:2], job.path)
        except DataError as error:
            errors.append(str(error))
            return None
        return job, job.camera.undistort_image(image) if job.camera else image

    def predict_inputs() -> Iterator[_ImageResult]:
        inputs = tqdm(
            map_in_threads(read_input, jobs, 1), "Images", len(jobs), leave=False, delay=1, disable=None
        )
        predictor = Predictor(model)
        labels: np.ndarray | None
        confidence: np.ndarray
        for job, image in filter(None, inputs):
            if planner:
                labels = planner.create_labeler(job.path, image.shape[:2]).label_array(image)[None]
                # Tiles have no confidence, and cover only tests whether it is zero.
                confidence = np.broadcast_to(np.float32(1), labels.shape)
            else:
                labels, confidence = (
                    predictor(image[None])[:2] if job.measurer else (None, np.empty((1, 0, 0)))
                )
                if is_shrunk_excessively(model, image.shape[:2]):
                    shrunk_images.append((job.path, 1 / get_working_scale(model, image.shape[:2])))
            if alternatives:
                labelings = model.alternatives(image[None], alternatives).labels[0]
            else:
                labelings = model.predict_on_batch(image[None]) if labels is None else labels
            before_write()
            yield _ImageResult(job, image, labelings.astype(np.uint8), confidence[0])

    def write_result(result: _ImageResult) -> None:
        job, image, labelings, confidence = result
        image = model.bands.render_view(image) if model.bands and overlay else image
        prediction = Prediction(labelings[0], confidence)
        if job.measurer:
            job.measurer.reset()
        measurements = measurement_writer.measure_frame(
            job.measurer, prediction, job.path.name, job.output_names[0], None
        )
        with output.replace_atomically(*job.output_names) as staging:
            labels_path, overlay_path, alternatives_directory = (staging / name for name in job.output_names)
            write_mask(labels_path, labelings[0], model.classes, durable=False)
            if overlay:
                write_image(
                    overlay_path,
                    render_overlay(image, prediction, model.classes, job.measurer, measurements),
                    durable=False,
                )
            if alternatives:
                _write_alternatives(alternatives_directory, image, labelings, model.classes, overlay)

    labeled_count = sum(1 for _ in map_in_threads(write_result, predict_inputs(), 1))
    if shrunk_images:
        (path, factor), other_count = shrunk_images[0], len(shrunk_images) - 1
        warnings.append(
            f"{path} was shrunk by a factor of {factor:.1f}, much more than the model's training frames, so small "
            "objects are lost. If it shows more ground than those frames do, pass `tile=True`."
            + f" The same applies to {other_count} more of the images."
            * bool(other_count)
        )
    return labeled_count


def _write_alternatives(
    directory: Path, image: np.ndarray, labelings: np.ndarray, classes: ClassSet, with_overview: bool
) -> None:
    for rank, labels in enumerate(labelings, 1):
        write_mask(directory / f"{rank}.png", labels, classes, durable=False)
    gray_levels = np.round(255 * disagreement(labelings[None])[0]).astype(np.uint8)
    write_image(directory / "disagreement.png", gray_levels, durable=False)
    if with_overview:
        plot.save(plot.alternatives(image, labelings, classes), directory / "overview.png")
