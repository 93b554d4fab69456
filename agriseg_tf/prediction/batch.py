"""Labeling images, videos, bags and live sources into a directory, one frame at a time and in bounded memory."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from agriseg_tf.camera import Camera, Mount
from agriseg_tf.camera.frame_geometry import create_measurer
from agriseg_tf.classes import ClassSet
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.inference.divmbest import check_diversity_options
from agriseg_tf.inference.predictor import Prediction
from agriseg_tf.inference.tile_network import TilePlanner
from agriseg_tf.io.input_tracker import InputTracker
from agriseg_tf.io.output_directory import OutputDirectory, open_output
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.band_files import find_input_frames
from agriseg_tf.media.discovery import MediaFiles, open_sources
from agriseg_tf.media.frame_source import VideoFrame
from agriseg_tf.media.live_source import LiveSource, is_live_address
from agriseg_tf.models import DeepSSVM, SegmentationModel
from agriseg_tf.prediction.images import label_images
from agriseg_tf.prediction.jobs import (
    ImageJob,
    SourceJob,
    check_output_collisions,
    create_source_job,
    find_inputs,
    plan_jobs,
)
from agriseg_tf.prediction.label_metadata import LabelMetadataWriter
from agriseg_tf.prediction.latency import LatencyStats
from agriseg_tf.prediction.measurements import MeasurementWriter, assign_measurers
from agriseg_tf.prediction.rasters import label_rasters
from agriseg_tf.prediction.sequences import label_source
from agriseg_tf.prediction.signals import stop_on_signals
from agriseg_tf.prediction.stream import Stream

# After two different sizes, `tf.function` has a trace for any size.
_WARM_UP_SIZES = (64, 96), (72, 128)


@dataclass
class PredictionSummary:
    """The result of `predict_files`.

    Attributes:
        frame_count: The number of images and frames labeled.
        errors: A message for each input that could not be read, or only in part.
        warnings: Messages about the files, bands and topics that were not used.
        latency: For a live source, its frame rate, latency and dropped frames.
    """

    frame_count: int = 0
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    latency: LatencyStats | None = None


def predict_files(
    model: SegmentationModel,
    inputs: PathLike | Sequence[PathLike],
    folder: PathLike,
    *,
    overlay: bool = False,
    alternatives: int | None = None,
    tile: bool = False,
    frame_by_frame: bool = False,
    topic: str | None = None,
    bit_depth: int | None = None,
    input_options: Mapping[str, str] | None = None,
    image_size: tuple[int, int] | None = None,
    corrected: bool | None = None,
    measure: str | Sequence[str] = (),
    camera: Camera | None = None,
    mount: Mount | None = None,
    overwrite: bool = False,
) -> PredictionSummary:
    """Label files or a live source, as `agriseg predict` does. An unreadable input does not stop the others.

    An image produces `STEM.png`. A video, bag or live source produces `STEM/000000.png` onwards and `STEM_times.csv`,
    and a bag also `STEM_bag`. Inputs with the same stem get their directory's name as a prefix. `classes.csv` lists
    the class ids.

    Args:
        model: A model of any family.
        inputs: Images, videos, bags and directories of them. Or one camera's device, URL or pipe, which is labeled
            until it ends or the process gets SIGINT or SIGTERM.
        folder: The output directory.
        overlay: Also write `STEM_overlay.jpg` or `.mp4`.
        alternatives: For a deep SSVM, also write this many diverse labelings of each image into `STEM_alternatives`,
            from `1.png` on, with `disagreement.png` (black for none, white for all). `overlay` adds `overview.png`.
        tile: Label each image in overlapping tiles instead of shrinking it. A GeoTIFF always is, into `STEM.tif`.
        frame_by_frame: Disables temporal smoothing.
        topic: The image topic to read, in bags that have several.
        bit_depth: The number of significant bits in a bag's 16-bit images.
        input_options: FFmpeg's options for a live source, such as `{"video_size": "1280x720"}`.
        image_size: The working size (height, width) of the network. By default, the model's.
        corrected: Whether the inputs already have the model's lens correction. By default their metadata decides.
        measure: Any of "cover", "obstacles", "rows" and "edge", for a line of `measurements.jsonl` for each frame.
        camera: The inputs' intrinsics, for measurements only. By default the model's camera, or a bag's CameraInfo.
        mount: The camera's pose. It adds metres to the measurements, and an occupancy grid to overlays and bags.
        overwrite: Replace the files that an earlier prediction wrote.

    Returns:
        The number of frames, and the errors and warnings.

    Raises:
        UsageError: If the options conflict, or an output would replace a file that it may not.
        DataError: If `inputs` holds nothing to label.
    """
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    live = next(
        (LiveSource(address, _print_status, input_options) for address in inputs if is_live_address(address)),
        None,
    )
    if live and len(inputs) > 1:
        raise UsageError(f"{live.name} is live, so it must be the only input.")
    if input_options and not live:
        raise UsageError("`input_options` applies to a live source, but no input is live. Omit it.")
    measurement_names = create_measurer(model.classes.names, model.classes.roles, None, None).check_names(
        measure
    )
    model = model.with_image_size(image_size)
    input_tracker = InputTracker([] if live else inputs, excluded_directories=[folder])
    summary = PredictionSummary()
    holder = f"predict on the live source {live.name}, in process {os.getpid()}" if live else None
    with (
        open_output(folder, "predict", overwrite=overwrite, indefinite_holder=holder) as output,
        ExitStack() as stack,
    ):
        image_paths, clips = MediaFiles([], []) if live else find_inputs(input_tracker)
        if alternatives is not None:
            _check_alternatives(model, alternatives, [live.name] if live else clips)
        band_files = None
        if model.bands:
            if videos := [live.name] if live else clips:
                raise UsageError(
                    f"{videos[0]} is read as 8-bit RGB video, but the model takes the bands {model.bands}. Pass image "
                    "files, or pass the frames as arrays to `Stream`."
                )
            band_files = find_input_frames(
                image_paths, model.bands, summary.errors, input_tracker.mark_skipped
            )
            summary.warnings += [model.bands.describe_view()] if overlay else []
        sources = open_sources(clips, topic, input_tracker, summary.errors, bit_depth)
        image_jobs, raster_jobs, source_jobs = plan_jobs(
            image_paths if band_files is None else list(band_files),
            sources,
            model.camera,
            corrected,
            summary.errors,
            mount is not None,
            band_files,
        )
        if tile or raster_jobs:
            _check_tiling(
                alternatives, measurement_names, mount, [live.name] if live else clips if tile else []
            )
        if live:
            source_jobs.append(create_source_job(live, live.stem, model.camera, corrected))
        jobs: list[ImageJob | SourceJob] = [*image_jobs, *source_jobs]
        output_names = [name for job in jobs for name in job.output_names]
        output_names += [name for job in raster_jobs for name in job.output_names]
        check_output_collisions(output_names, [*image_paths, *clips], output.path)
        output.check_replaceable(*output_names)
        if measurement_names or mount:
            assign_measurers(jobs, model.classes, model.camera, camera, mount)
        measurement_writer = MeasurementWriter(output, measurement_names, stack)
        correction = model.camera if any(job.camera for job in jobs) else None
        write_metadata = LabelMetadataWriter(output, model.classes, correction).write_once
        planner = TilePlanner(model, model.image_size if image_size else None)

        summary.frame_count = label_images(
            model,
            image_jobs,
            output,
            input_tracker,
            summary.errors,
            overlay=overlay,
            alternatives=alternatives,
            before_write=write_metadata,
            measurement_writer=measurement_writer,
            planner=planner if tile else None,
            warnings=summary.warnings,
        )
        summary.frame_count += label_rasters(
            model,
            planner,
            raster_jobs,
            output,
            input_tracker,
            summary.errors,
            overlay=overlay,
            before_write=write_metadata,
            measurement_writer=measurement_writer,
        )
        if source_jobs:
            stream = Stream(model, corrected=True, frame_by_frame=frame_by_frame)
            for job in source_jobs:
                _run_source_job(
                    job, stream, model.classes, output, overlay, write_metadata, measurement_writer, summary
                )
    summary.warnings += input_tracker.format_warnings()
    if camera and not mount:
        summary.warnings.append("`camera` has no effect without `mount`. It does not undistort the inputs.")
    if mount and not model.classes.get_role_indices("drivable"):
        summary.warnings.append("No class has the role 'drivable', so there is no occupancy grid.")
    return summary


def _run_source_job(
    job: SourceJob,
    stream: Stream,
    classes: ClassSet,
    output: OutputDirectory,
    overlay: bool,
    before_write: Callable[[], None],
    measurement_writer: MeasurementWriter,
    summary: PredictionSummary,
) -> None:
    source = job.source

    def predict_frame(frame: VideoFrame) -> Prediction:
        prediction = stream(frame.image, frame.time)
        if summary.latency and frame.stamp:
            summary.latency.record_frame(frame.stamp)
        before_write()
        return prediction

    with ExitStack() as stack:
        if isinstance(source, LiveSource):
            summary.latency = LatencyStats()
            stack.enter_context(stop_on_signals(source.stop))
            # Tracing takes seconds, which would otherwise delay the first frames.
            for size in _WARM_UP_SIZES:
                stream(np.zeros((*size, 3), np.uint8))
            _print_status(f"{source.name} will be labelled until it ends, or Ctrl+C is pressed.")
        stream.reset()
        try:
            summary.frame_count += label_source(
                job, predict_frame, classes, output, overlay=overlay, measurement_writer=measurement_writer
            )
        except DataError as error:
            summary.errors.append(str(error))
        else:
            if source.corruption_warning:
                summary.errors.append(f"{source.corruption_warning} Its readable frames were labelled.")
    if summary.latency and isinstance(source, LiveSource):
        summary.latency.dropped_frame_count = source.dropped_frame_count


def _check_alternatives(model: SegmentationModel, count: int, videos: Sequence[object]) -> None:
    check_diversity_options(count)
    if not isinstance(model, DeepSSVM):
        raise UsageError(f"`alternatives` needs a deep-ssvm model, but this one is {model.family}. Omit it.")
    if videos:
        raise UsageError(
            f"`alternatives` applies to images only, but {videos[0]} is a video. "
            "`agriseg frames` extracts images from it."
        )


def _check_tiling(
    alternatives: int | None, measurement_names: Sequence[str], mount: Mount | None, videos: Sequence[object]
) -> None:
    if alternatives or mount or set(measurement_names) - {"cover"}:
        raise UsageError(
            "A GeoTIFF or an image with `tile=True` is labelled in tiles, which supports no `alternatives`, "
            "no `mount`, and no `measure` other than cover. Omit that option."
        )
    if videos:
        raise UsageError(
            f"`tile=True` applies to images only, but {videos[0]} is a video. Label it separately."
        )


def _print_status(message: str) -> None:
    tqdm.write(message, sys.stderr)
