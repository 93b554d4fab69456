"""The one path from images to a prediction: network, solver, postprocessing."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import keras
import tensorflow as tf

from agriseg_tf.inference.input_validation import validate_sample
from agriseg_tf.inference.postprocessing import Postprocessor
from agriseg_tf.inference.visibility import compute_visibility
from agriseg_tf.layers.bands import get_view_channels, normalize_bands
from agriseg_tf.pipeline.transforms import get_reference_image
from agriseg_tf.resizing import Size, get_spatial_size, resize_labels

Tensors = dict[str, tf.Tensor]
type PredictionField = Literal[
    "labels", "confidence", "scores", "grid_scores", "grid_confidence", "boundary_labels"
]

#: The entry of `run_network`'s result that holds `compute_visibility`. Exports store this name.
VISIBILITY = "seen"


class InferenceGraph:
    """A model's inference in three steps, for `predict`, `Stream` and every export.

    The result of `run_network` is the interface between the network and the solver. Tiling and temporal smoothing
    blend its entries before `build_prediction`, and quantization applies only to what comes before it.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def predict_sample(self, inputs: Any, fields: Sequence[PredictionField]) -> Tensors:
        """Validate a batch of images or a sample, and return `build_prediction`'s `fields` at its size."""
        sample = validate_sample(inputs, self.model.bands)
        size = get_spatial_size(get_reference_image(sample))
        return self.build_prediction(self.run_network(sample), size, fields)

    def run_network(self, sample: Mapping[str, Any]) -> Tensors:
        """Run the preprocessing stages and the network.

        Args:
            sample: A batch with "images", or with the results of the model's preprocessing stages.

        Returns:
            The model's outputs, which include the terms of its energy, and `VISIBILITY`.
        """
        visibility = compute_visibility(self.compute_view(sample))
        return {**self.model(sample, training=False), VISIBILITY: visibility}

    def compute_view(self, sample: Mapping[str, Any]) -> tf.Tensor:
        """Return the sample's reference image as RGB, from about 0 to 255."""
        image = get_reference_image(sample)
        if not (bands := self.model.bands):
            return image
        return get_view_channels(normalize_bands(image, bands) if "images" in sample else image)

    def solve_labels(self, outputs: Tensors) -> tf.Tensor:
        """Minimize the energy in `outputs`, and return the int32 label of each node."""
        return self.model.solve_labels(outputs)

    def build_prediction(
        self,
        outputs: Tensors,
        size: Size,
        fields: Sequence[PredictionField],
        *,
        smoothed_unary: tf.Tensor | None = None,
        nodes: tf.Tensor | None = None,
    ) -> Tensors:
        """Run the solver and the postprocessing.

        Args:
            outputs: The result of `run_network`. Only the confidence fields need its `VISIBILITY`.
            size: The (height, width) of the prediction.
            fields: Which of these to compute. At `size`: int32 "labels", "confidence" and "scores". On the model's
                grid: "grid_scores" and "grid_confidence". "boundary_labels" lacks only the final nearest-neighbor
                enlargement to "labels".
            smoothed_unary: Replaces the unaries for the labels. Confidence still uses those of `outputs`, since
                smoothing counts the same evidence repeatedly and would overstate it.
            nodes: The result of `solve_labels`, if the caller already has it.

        Returns:
            A batched tensor for each of `fields`.
        """
        smoothed = outputs if smoothed_unary is None else outputs | {"unary": smoothed_unary}
        nodes = self.solve_labels(smoothed) if nodes is None else nodes
        for_scores = self._create_postprocessor(outputs, nodes)
        for_labels = for_scores if smoothed_unary is None else self._create_postprocessor(smoothed, nodes)

        # `tf.function` prunes the tensors that no field uses.
        results = {"boundary_labels": for_labels.compute_boundary_labels(size)}
        results["labels"] = resize_labels(results["boundary_labels"], size)
        if set(fields) - set(results):
            results["grid_scores"] = for_scores.compute_grid_scores()
        if "scores" in fields:
            results["scores"] = for_scores.compute_scores(results["labels"])
        if "confidence" in fields or "grid_confidence" in fields:
            grid_confidence = tf.reduce_max(results["grid_scores"], -1) * outputs[VISIBILITY][:, None, None]
            results["grid_confidence"] = grid_confidence
            results["confidence"] = tf.image.resize(grid_confidence[..., None], size)[..., 0]
        return {field: results[field] for field in fields}

    def _create_postprocessor(self, outputs: Tensors, nodes: tf.Tensor) -> Postprocessor:
        return self.model.create_postprocessor(outputs, nodes)
