"""Inference: the path from images to a prediction, and other ways to derive labels from energies or scores."""

from agriseg_tf.inference.divmbest import disagreement, div_m_best, diverse_labellings
from agriseg_tf.inference.predictor import Prediction
from agriseg_tf.inference.refinement import refine
from agriseg_tf.inference.reranking import reranking_costs

__all__ = ["Prediction", "disagreement", "div_m_best", "diverse_labellings", "refine", "reranking_costs"]
