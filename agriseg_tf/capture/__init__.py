"""Frame extraction, frame selection and lens calibration. Nothing here imports TensorFlow."""

from agriseg_tf.capture.calibration import LensCalibration, calibrate
from agriseg_tf.capture.extraction import ExtractionResult, extract_frames
from agriseg_tf.capture.footage import Footage
from agriseg_tf.capture.ground_calibration import GroundCalibration, calibrate_ground
from agriseg_tf.capture.selection import select_frames

__all__ = [
    "ExtractionResult",
    "Footage",
    "GroundCalibration",
    "LensCalibration",
    "calibrate",
    "calibrate_ground",
    "extract_frames",
    "select_frames",
]
