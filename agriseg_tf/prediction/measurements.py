"""Measuring the predictions of `predict_files`, and writing `measurements.jsonl`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import IO, Any

import numpy as np

from agriseg_tf import plot
from agriseg_tf.camera import Camera, Mount
from agriseg_tf.camera.frame_geometry import create_measurer, select_frame_camera
from agriseg_tf.classes import ClassSet
from agriseg_tf.data.undistortion_policy import is_rectified_topic
from agriseg_tf.errors import prefix_errors
from agriseg_tf.inference.predictor import Prediction
from agriseg_tf.io.output_directory import OutputDirectory
from agriseg_tf.plot.measurements import draw_measurements
from agriseg_tf.plot.overlay import draw_legend
from agriseg_tf.prediction.jobs import ImageJob, SourceJob
from agriseg_tf.runtime.measurement import FrameMeasurer

MEASUREMENTS_FILE = "measurements.jsonl"


def assign_measurers(
    jobs: Sequence[ImageJob | SourceJob],
    classes: ClassSet,
    model_camera: Camera | None,
    camera: Camera | None,
    mount: Mount | None,
) -> None:
    """Set each job's `measurer`, and with a mount its `frame_camera`. Jobs with the same camera share a measurer.

    Raises:
        UsageError: If a job has no known camera, `camera` contradicts its lens correction, or it sees no ground.
        DataError: If a bag's CameraInfo is needed but unusable.
    """
    get_measurer = cache(
        lambda frame_camera: create_measurer(classes.names, classes.roles, frame_camera, mount)
    )
    select_camera = cache(
        lambda correction: select_frame_camera(camera, correction, model_camera, "The input")
    )
    for job in jobs:
        source = job.source if isinstance(job, SourceJob) else None
        with prefix_errors(job.path if isinstance(job, ImageJob) else job.source.name):
            if mount:
                job.frame_camera = select_camera(job.camera or job.recorded_correction)
                if job.frame_camera is None and source:
                    job.frame_camera = source.read_camera(is_rectified_topic(source.name))
            job.measurer = get_measurer(job.frame_camera)


class MeasurementWriter:
    """Appends a line to `measurements.jsonl` for each frame. The earlier file is replaced at the first line.

    Args:
        output: The locked output directory.
        names: The measurements to compute. With none, nothing is written.
        stack: Closes the file.

    Raises:
        UsageError: If the file exists and may not be replaced.
    """

    def __init__(self, output: OutputDirectory, names: Sequence[str], stack: ExitStack) -> None:
        self.names, self._output, self._stack = names, output, stack
        self._file: IO[bytes] | None = None
        if names:
            output.check_replaceable(MEASUREMENTS_FILE)

    def measure_frame(
        self,
        measurer: FrameMeasurer | None,
        prediction: Prediction,
        file: str,
        labels_name: str,
        time: float | None,
    ) -> dict[str, Any]:
        """Measure a prediction and write its line. Return the measurements, which are empty if none is requested."""
        if not self.names or measurer is None:
            return {}
        measurements = measurer.measure(prediction, self.names)
        self.write_record(file, labels_name, time, measurements)
        return measurements

    def write_record(
        self, file: str, labels_name: str, time: float | None, measurements: dict[str, Any]
    ) -> None:
        """Write the line of the input `file`, whose labels are at `labels_name` in the output directory."""
        record = {"file": file, "labels": labels_name, "time": time, **measurements}
        stream = self._open_file()
        stream.write(json.dumps(record).encode() + b"\n")
        stream.flush()

    @contextmanager
    def roll_back_on_error(self) -> Iterator[None]:
        """Remove the block's lines if it fails, as the transaction of a recording's labels does."""
        position = self._file.tell() if self._file else 0
        try:
            yield
        except BaseException:
            if self._file:
                self._file.truncate(self._file.seek(position))
            raise

    def _open_file(self) -> IO[bytes]:
        if self._file is None:
            # The manifest is not thread-safe, so this runs in the one thread that writes labels.
            with self._output.replace_atomically(MEASUREMENTS_FILE):
                pass
            self._stack.enter_context(self._output.update_in_place(MEASUREMENTS_FILE))
            self._file = self._stack.enter_context((self._output.path / MEASUREMENTS_FILE).open("wb"))
        return self._file


def render_overlay(
    image: np.ndarray,
    prediction: Prediction,
    classes: ClassSet,
    measurer: FrameMeasurer | None,
    measurements: dict[str, Any],
) -> np.ndarray:
    """Draw a frame's labels and measurements over it, and with a mount its occupancy grid."""
    overlay = plot.paint(image, prediction.labels, classes)
    grid = measurer.compute_occupancy_grid(prediction) if measurer and measurer.has_occupancy_grid else None
    draw_measurements(overlay, measurements, grid)
    draw_legend(overlay, prediction.labels, classes)
    return overlay
