"""A model's predictions as NumPy arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from agriseg_tf.inference.graph import InferenceGraph, PredictionField, Tensors
from agriseg_tf.inference.input_validation import to_sample, translate_tf_errors


class Prediction(NamedTuple):
    """Labels and their confidence, at the size of the input images.

    Attributes:
        labels: Class indices.
        confidence: The probability that each label is correct. It is 0 for a black, overexposed or covered frame.
        scores: If requested, with a last axis of classes. They sum to 1, and are highest at the label.
    """

    labels: np.ndarray
    confidence: np.ndarray
    scores: np.ndarray | None = None


class Predictor:
    """Runs a model's `InferenceGraph` as a `tf.function`."""

    def __init__(self, model: keras.Model) -> None:
        self._graph = InferenceGraph(model)
        self._graph_function = tf.function(self._predict_tensors, reduce_retracing=True, autograph=False)

    def __call__(self, images: Any, *, scores: bool = False) -> Prediction:
        """Predict a batch.

        Args:
            images: RGB (B, H, W, 3) from 0 to 255, or the raw values (B, H, W, C) of the model's `bands`, or the
                inputs of one of its `batches`.
            scores: Also compute each class's score at the images' size.

        Returns:
            int32 labels and float32 confidence, both (B, H, W), and any scores (B, H, W, L).

        Raises:
            UsageError: If the images have the wrong shape or range.
        """
        fields: tuple[PredictionField, ...] = "labels", "confidence"
        return Prediction(*self._predict_arrays(images, (*fields, "scores") if scores else fields))

    def predict_with_grid_scores(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return labels (B, H, W), and scores (B, h, w, L) on the model's grid, which are much cheaper to compute."""
        labels, scores = self._predict_arrays(images, ("labels", "grid_scores"))
        return labels, scores

    @translate_tf_errors
    def _predict_arrays(self, images: Any, fields: tuple[PredictionField, ...]) -> list[np.ndarray]:
        sample = dict(images) if isinstance(images, Mapping) else {"images": np.asarray(images)}
        if bands := self._graph.model.bands:
            # A trace for arrays of several shapes would not know the channel count.
            sample = to_sample(sample, bands)
        # The temperature is a constant in the graph, so it is passed to trigger a retrace when it changes.
        tensors = self._graph_function(sample, fields, self._graph.model.temperature)
        return [tensors[field].numpy() for field in fields]

    def _predict_tensors(self, sample: Tensors, fields: tuple[PredictionField, ...], _: float) -> Tensors:
        return self._graph.predict_sample(sample, fields)
