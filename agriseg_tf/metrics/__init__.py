"""Metrics that ignore void: streaming ones for `fit`, and the full report."""

from agriseg_tf.metrics.confusion import Confusion
from agriseg_tf.metrics.frame_metrics import ScoringInput
from agriseg_tf.metrics.report import ModelComparison, Report

__all__ = ["Confusion", "ModelComparison", "Report", "ScoringInput"]
