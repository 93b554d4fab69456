"""Labeling a camera's frames in order with TensorFlow, with temporal smoothing."""

import numpy as np
import tensorflow as tf

from agriseg_tf.camera import Camera, Mount
from agriseg_tf.camera.frame_geometry import create_measurer, select_frame_camera
from agriseg_tf.errors import UsageError
from agriseg_tf.inference.graph import InferenceGraph, Tensors
from agriseg_tf.inference.predictor import Prediction
from agriseg_tf.models import SegmentationModel
from agriseg_tf.runtime.base import BaseSegmenter, SegmentationResult


class Stream(BaseSegmenter):
    """Labels one camera's frames in order, as an export's `Segmenter` does.

    Temporal smoothing warps the costs of earlier frames along the optical flow into each frame's energy. A scene cut,
    a time gap or a change of size discards that history, and the frame is labeled as a single image. A model whose
    nodes are superpixels is not smoothed.

    Args:
        model: A model of any family.
        corrected: The frames already have the model's lens correction. Otherwise they are undistorted here.
        frame_by_frame: Disables temporal smoothing.
        channel_order: "rgb", or "bgr" for frames from OpenCV.
        camera: The frames' intrinsics, for measurements only. By default, the model's camera.
        mount: The camera's pose, for measurements in metres and the occupancy grid.

    Example:
        >>> from agriseg_tf import data, models
        >>> stream = Stream(models.load("offroad"))
        >>> frame = data.synthetic(1, 1, 1).frames("train")[0].image()
        >>> [stream(frame, time).labels.shape for time in (0.0, 0.1)]
        [(160, 320), (160, 320)]
    """

    _error_type = UsageError

    def __init__(
        self,
        model: SegmentationModel,
        *,
        corrected: bool = False,
        frame_by_frame: bool = False,
        channel_order: str = "rgb",
        camera: Camera | None = None,
        mount: Mount | None = None,
    ) -> None:
        is_grid = model.get_energies(model.output).is_grid
        self._graph, self._camera = InferenceGraph(model), None if corrected else model.camera
        measurer = create_measurer(
            model.classes.names,
            model.classes.roles,
            select_frame_camera(camera, self._camera, model.camera),
            mount,
        )
        super().__init__(
            model.classes.roles, frame_by_frame or not is_grid, channel_order, measurer, model.bands
        )
        self._network_function, self._decoder_function = (
            tf.function(function, reduce_retracing=True, autograph=False)
            for function in (self._graph.run_network, self._build_prediction)
        )

    def __call__(self, frame: np.ndarray, time: float | None = None) -> Prediction:
        """Label the next frame.

        Args:
            frame: uint8 (H, W, 3) of any size, in `channel_order`. For a model with bands, their raw values (H, W, C).
            time: The frame's timestamp in seconds. Without it, time gaps and a frozen camera go undetected.

        Returns:
            uint8 labels and float32 confidence, both (H, W).

        Raises:
            UsageError: If `frame` or `time` is invalid.
            DataError: If a raw frame has another aspect ratio than the model's camera.
        """
        return Prediction(*self._segment_frame(frame, time))

    def _undistort_frame(self, frame: np.ndarray) -> np.ndarray:
        return self._camera.undistort_image(frame) if self._camera else frame

    def _run_network(self, image: np.ndarray) -> dict[str, np.ndarray]:
        outputs = self._network_function({"images": image[None]})
        return outputs | {"unary": outputs["unary"].numpy()}

    def _decode_outputs(
        self, outputs: dict[str, np.ndarray], smoothed_unary: np.ndarray, size: tuple[int, int]
    ) -> SegmentationResult:
        labels, confidence = self._decoder_function(outputs, smoothed_unary, size)
        return SegmentationResult(labels.numpy(), confidence.numpy())

    def _build_prediction(
        self, outputs: Tensors, smoothed_unary: tf.Tensor, size: tuple[int, int]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        prediction = self._graph.build_prediction(
            outputs, size, ("labels", "confidence"), smoothed_unary=smoothed_unary
        )
        return tf.cast(prediction["labels"][0], tf.uint8), prediction["confidence"][0]
