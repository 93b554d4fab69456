"""The runner of an ONNX export."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from .bands import BandSet
from .base import BaseSegmenter, SegmentationResult
from .measurement import FrameMeasurer
from .metadata import DECODER_FILE, NETWORK_FILE, read_classes, read_settings
from .network_inputs import get_input_dimensions, prepare_network_inputs
from .sessions import open_session, run_session
from .undistortion import compute_undistortion_maps, matches_aspect_ratio, remap_image

_logger = logging.getLogger(__name__)


class Segmenter(BaseSegmenter):
    """Labels one camera's frames in order, with ONNX Runtime.

    The first frame of each size takes longer, since the graphs are optimized for that size.

    Args:
        folder: The output directory of an ONNX export.
        channel_order: "rgb", or "bgr" for frames from OpenCV.
        frame_by_frame: Disables temporal smoothing.
        threads: The size of ONNX Runtime's thread pool. 0 is one thread for each core.
        providers: The network's execution providers in order of preference, such as ["CUDAExecutionProvider"]. By
            default, any installed accelerator unless the export is int8. The CPU is the last fallback, and always
            runs the solver.

    Attributes:
        classes: The `index`, `id`, `name`, `color` and `role` of each label.
        bands: None for an RGB model. Otherwise a frame is (H, W, C), with the raw values of `bands.names`.
        provider: The name of the execution provider that runs the network, or None before the first frame.

    Raises:
        FileNotFoundError: If `folder` is not an ONNX export.
        ValueError: If the export has a newer format, or `channel_order` is invalid.
    """

    def __init__(
        self,
        folder: str | os.PathLike,
        *,
        channel_order: str = "rgb",
        frame_by_frame: bool = False,
        threads: int = 0,
        providers: Sequence[Any] | None = None,
    ) -> None:
        self._directory, self._threads, self._providers = Path(folder).absolute(), threads, providers
        self._settings = read_settings(self._directory)
        if providers is None and self._settings.get("precision") == "int8":
            # Accelerators lack the int8 operators, and would copy every activation to the CPU and back.
            self._providers = ()
        self.classes = read_classes(self._directory)
        self.provider: str | None = None
        names, roles = ([entry[key] for entry in self.classes] for key in ("name", "role"))
        measurer = FrameMeasurer(
            names, roles, self._settings.get("frame_camera"), self._settings.get("mount")
        )
        bands = BandSet.from_config(self._settings["bands"]) if "bands" in self._settings else None
        super().__init__(roles, frame_by_frame, channel_order, measurer, bands)
        self._maps: tuple[np.ndarray, np.ndarray] | None = None
        self._sessions: dict[str, tuple[dict[str, int], Any]] = {}

    def __call__(self, frame: np.ndarray, time: float | None = None) -> SegmentationResult:
        """Label the next frame.

        Args:
            frame: uint8 (H, W, 3) of any size, in `channel_order`. If the export has a camera, the frame is raw and
                the result is aligned with the undistorted frame.
            time: The frame's timestamp in seconds. Without it, time gaps and a frozen camera go undetected.

        Returns:
            Labels and confidence, both (H, W).

        Raises:
            ValueError: If `frame` or `time` is invalid.
        """
        return self._segment_frame(frame, time)

    def _undistort_frame(self, frame: np.ndarray) -> np.ndarray:
        lens, (height, width) = self._settings["camera"], frame.shape[:2]
        if not lens:
            return frame
        if not matches_aspect_ratio(lens, height, width):
            raise ValueError(
                f"`frame` is {height}x{width} (height x width), but raw frames must have the aspect ratio of the "
                f"camera's {lens['size'][0]}x{lens['size'][1]}. For undistorted frames, export with `corrected=True`."
            )
        if self._maps is None or self._maps[0].shape != (height, width):
            self._maps = compute_undistortion_maps(lens, height, width)
        return remap_image(frame, self._maps)

    def _run_network(self, image: np.ndarray) -> dict[str, np.ndarray]:
        inputs = prepare_network_inputs(self._settings, image, self.bands)
        session = self._get_session(NETWORK_FILE, get_input_dimensions(inputs), self._providers)
        if self.provider != session.get_providers()[0]:
            self.provider = session.get_providers()[0]
            _logger.info("The network runs on %s.", self.provider)
        return run_session(session, inputs)

    def _decode_outputs(
        self, outputs: dict[str, np.ndarray], smoothed_unary: np.ndarray, size: tuple[int, int]
    ) -> SegmentationResult:
        (height, width), (rows, columns) = size, smoothed_unary.shape[1:3]
        dimensions = {"height": height, "width": width, "rows": rows, "columns": columns}
        # The input "frame" has no elements: its shape passes the frame size to the graph.
        inputs = {**outputs, "carried": smoothed_unary, "frame": np.empty((height, width, 0), np.float32)}
        decoded = run_session(self._get_session(DECODER_FILE, dimensions), inputs)
        labels = decoded["labels"][0].astype(np.uint8)
        return SegmentationResult(
            cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT),
            cv2.resize(decoded["confidence"][0], (width, height)),
        )

    def _get_session(
        self, name: str, dimensions: dict[str, int], providers: Sequence[Any] | None = ()
    ) -> Any:
        """Return the session of the file `name`, reopened if `dimensions` has changed since the last frame."""
        if name not in self._sessions or self._sessions[name][0] != dimensions:
            session = open_session(self._directory / name, self._threads, providers, dimensions)
            self._sessions[name] = dimensions, session
        return self._sessions[name][1]
