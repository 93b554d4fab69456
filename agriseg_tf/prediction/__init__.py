"""Labeling images, videos, bags and live sources."""

from agriseg_tf.prediction.batch import PredictionSummary, predict_files
from agriseg_tf.prediction.stream import Stream

__all__ = ["PredictionSummary", "Stream", "predict_files"]
