"""Labeling the frames of a video, a bag or a live source into files."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from tqdm import tqdm

from agriseg_tf.classes import ClassSet
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.data.masks import write_mask
from agriseg_tf.inference.predictor import Prediction
from agriseg_tf.io.output_directory import OutputDirectory
from agriseg_tf.media.frame_source import VideoFrame
from agriseg_tf.media.live_source import LiveSource
from agriseg_tf.media.video.writer import open_video_writer
from agriseg_tf.prediction.jobs import SourceJob
from agriseg_tf.prediction.measurements import MeasurementWriter, render_overlay


class _FrameResult(NamedTuple):
    frame_index: int
    frame: VideoFrame
    prediction: Prediction


def label_source(
    job: SourceJob,
    predict_frame: Callable[[VideoFrame], Prediction],
    classes: ClassSet,
    output: OutputDirectory,
    *,
    overlay: bool,
    measurement_writer: MeasurementWriter,
) -> int:
    """Label a source's frames in order into `output`, and return their number.

    Raises:
        DataError: If the source cannot be read, or its frames do not match the job's camera.
    """
    source = job.source
    with closing(source.read_frames()) as raw_frames, ThreadPoolExecutor(1) as reader:
        frames: Iterator[VideoFrame] = (_undistort_frame(frame, job) for frame in raw_frames)
        # Prefetching a live frame would only add latency.
        frames = frames if isinstance(source, LiveSource) else _prefetch_frames(frames, reader)
        if (first_frame := next(frames, None)) is None:
            return 0
        total = source.duration and round(source.duration * source.fps)
        progress = tqdm(
            chain([first_frame], frames), job.stem, total, leave=False, delay=1, disable=None, unit=" frames"
        )
        results = (_FrameResult(index, frame, predict_frame(frame)) for index, frame in enumerate(progress))
        return _write_results(
            results, job, classes, output, overlay, first_frame.stamp is not None, measurement_writer
        )


def _undistort_frame(frame: VideoFrame, job: SourceJob) -> VideoFrame:
    if camera := job.camera or job.frame_camera:
        camera.check_size(frame.image.shape[:2], job.source.name)
    return replace(frame, image=job.camera.undistort_image(frame.image)) if job.camera else frame


def _prefetch_frames(frames: Iterator[VideoFrame], reader: ThreadPoolExecutor) -> Iterator[VideoFrame]:
    future = reader.submit(next, frames, None)
    while (frame := future.result()) is not None:
        future = reader.submit(next, frames, None)
        yield frame


def _write_results(
    results: Iterator[_FrameResult],
    job: SourceJob,
    classes: ClassSet,
    output: OutputDirectory,
    overlay: bool,
    has_stamps: bool,
    measurement_writer: MeasurementWriter,
) -> int:
    """Write a recording's results in one transaction, and a live source's labels and timestamps frame by frame."""
    source, is_live = job.source, isinstance(job.source, LiveSource)
    labels_name, times_name, overlay_name, bag_name = job.output_names
    input_name = getattr(getattr(source, "path", None), "name", source.name)
    if job.measurer:
        job.measurer.reset()
    with ExitStack() as stack:
        if is_live:
            # An empty transaction removes the earlier results.
            with output.replace_atomically(*job.output_names):
                pass
            stack.enter_context(output.update_in_place(times_name))
        else:
            stack.enter_context(measurement_writer.roll_back_on_error())
        staging = stack.enter_context(output.replace_atomically(*([] if is_live else job.output_names)))
        times_file = stack.enter_context(
            ((output.path if is_live else staging) / times_name).open("w", 1, "ascii")
        )
        times_file.write("file,time" + ",stamp" * has_stamps + "\n")
        write_overlay = overlay and stack.enter_context(open_video_writer(staging / overlay_name, source.fps))
        open_label_writer = getattr(source, "open_label_writer", None)
        write_messages = open_label_writer and stack.enter_context(
            open_label_writer(staging / bag_name, classes, job.measurer)
        )

        def write_result(result: _FrameResult) -> _FrameResult:
            index, frame, prediction = result
            name = f"{index:06}.png"
            with output.replace_atomically() if is_live else nullcontext(staging) as root:
                write_mask(root / labels_name / name, prediction.labels, classes, durable=False)
            stamp = ",{}.{:09}".format(*divmod(frame.stamp.capture_time_ns, 10**9)) if frame.stamp else ""
            times_file.write(f"{name},{frame.time:.6f}{stamp}\n")
            measurements = measurement_writer.measure_frame(
                job.measurer, prediction, input_name, f"{labels_name}/{name}", round(frame.time, 6)
            )
            if write_overlay:
                write_overlay(
                    render_overlay(frame.image, prediction, classes, job.measurer, measurements), frame.time
                )
            return result

        frame_count = 0
        # A single writer thread keeps the frames in order. It must finish before the files are closed.
        with closing(map_in_threads(write_result, results, 1)) as written:  # type: ignore[type-var]
            for _, frame, prediction in written:
                # SQLite can be used only from the thread that opened it.
                if write_messages:
                    write_messages(frame.stamp, prediction.labels, prediction.confidence)
                frame_count += 1
        return frame_count
