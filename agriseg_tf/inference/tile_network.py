"""A model as the `TileNetwork` of `inference.tiling`, and the scale at which it labels an image in tiles."""

import math
from functools import lru_cache

import keras
import numpy as np
import tensorflow as tf

from agriseg_tf.errors import DataError
from agriseg_tf.inference.graph import InferenceGraph, Tensors
from agriseg_tf.inference.postprocessing import Postprocessor
from agriseg_tf.inference.tiling import Terms, TileAxis, TiledLabeler
from agriseg_tf.resizing import WorkingSize

#: The largest factor by which an image is enlarged or reduced.
MAX_SCALE = 16
# Within this tolerance, resampling would only blur the image.
_SCALE_TOLERANCE = 0.03
# A convolutional network's cost per pixel is constant, so large tiles reduce the cost of the overlap.
_CONVOLUTIONAL_TILE_LENGTH, _SMALL_TILE_QUANTUM = 1216, 512
_MIN_TILE_LENGTH, _MAX_SOURCE_TILE_LENGTH = 224, 2048
_MAX_TERM_BYTES = 32 << 20
# For a model that does not record its frame size. 4K video is then just within the limit.
_ASSUMED_FRAME_SIZE, _MAX_RELATIVE_SHRINKAGE = (720, 1280), 3.2
# For families that have no working size.
_DEFAULT_SIZE = WorkingSize(360 * 480, 8)


class ModelTileNetwork:
    """Runs the two halves of a model's `InferenceGraph` on tiles of the model's fixed working size.

    The terms of a family without a grid are the costs of its scores, and have no edges.
    """

    def __init__(self, model: keras.Model, tile_size: tuple[int, int]) -> None:
        self.tile_size, self.cell_size = tile_size, _get_size_rule(model).multiple
        self.term_bytes = _estimate_term_bytes(model) * math.prod(tile_size)
        self._graph, self._has_grid = InferenceGraph(model), hasattr(model, "preset")
        self._shared_terms: Tensors = {}
        self._network_function = tf.function(self._run_network, autograph=False)
        self._solver_function = tf.function(self._run_solver, reduce_retracing=True, autograph=False)

    def compute_terms(self, tile: np.ndarray) -> Terms:
        terms, self._shared_terms = self._network_function(tile[None])
        return {name: tensor.numpy()[0] for name, tensor in terms.items()}

    def solve_labels(self, terms: Terms, size: tuple[int, int]) -> np.ndarray:
        outputs = {name: values[None] for name, values in terms.items()} | self._shared_terms
        return self._solver_function(outputs, np.array(size, np.int32)).numpy()[0]

    def _run_network(self, images: tf.Tensor) -> tuple[Tensors, Tensors]:
        """Return the terms that have a value for each node, and those that all tiles share."""
        if not self._has_grid:
            scores = self._graph.predict_sample({"images": images}, ("scores",))["scores"]
            return {"unary": -tf.math.log(scores + 1e-30)}, {}
        energies = self._graph.model.get_energies(self._graph.run_network({"images": images}))
        terms = energies.terms
        return terms, {"tables": terms.pop("tables")} if energies.has_shared_tables else {}

    def _run_solver(self, outputs: Tensors, size: tf.Tensor) -> tf.Tensor:
        if self._has_grid:
            labels = self._graph.build_prediction(outputs, size, ("labels",))["labels"]
        else:
            unary = outputs["unary"]
            labels = Postprocessor(unary, tf.argmin(unary, -1, output_type=tf.int32)).compute_labels(size)
        return tf.cast(labels, tf.uint8)


class TilePlanner:
    """Chooses the scale and the tile size for each image that a model labels in tiles.

    Args:
        model: A model of any family.
        tile_size: Overrides the tile size. It must be the model's working size.
    """

    def __init__(self, model: keras.Model, tile_size: tuple[int, int] | None = None) -> None:
        self._model, self._size_rule = model, _get_size_rule(model)
        preset = getattr(model, "preset", None)
        self._is_resizable = not tile_size and preset is not None and not preset.has_size_dependent_weights
        self._get_network = lru_cache(2)(self._create_network)

    def create_labeler(
        self,
        name: object,
        size: tuple[int, int],
        ground_resolution: float | None = None,
        pixel_bytes: int = 3,
    ) -> TiledLabeler:
        """Create the labeler of the image `name`.

        Args:
            size, pixel_bytes: As for `TiledLabeler`.
            ground_resolution: The image's metres per pixel, if known.

        Raises:
            DataError: If that differs from the model's by more than a factor of `MAX_SCALE`.
        """
        scale = get_training_scale(self._model) or 1.0
        if ground_resolution and (model_resolution := self._model.ground_resolution):
            if not 1 / MAX_SCALE <= (ratio := ground_resolution / model_resolution) <= MAX_SCALE:
                raise DataError(
                    f"{name} has {ground_resolution:g} m per pixel, but the model was trained on {model_resolution:g}, "
                    f"which differs by more than a factor of {MAX_SCALE}. Check its CRS, or use another model."
                )
            scale *= ratio
        scale = 1.0 if abs(scale - 1) < _SCALE_TOLERANCE else max(scale, 1 / MAX_SCALE)
        return TiledLabeler(self._get_network(self._select_tile_size(size, scale)), size, scale, pixel_bytes)

    def _select_tile_size(self, size: tuple[int, int], scale: float) -> tuple[int, int]:
        rule = self._size_rule
        if not self._is_resizable:
            return rule((1, 1))
        # Attention costs the square of the area, and is most accurate at the area on which it was trained.
        has_attention = "features" in self._model.preset.sampling.entries
        length = min(
            math.sqrt(math.prod(rule((1, 1)))) if has_attention else _CONVOLUTIONAL_TILE_LENGTH,
            _MAX_SOURCE_TILE_LENGTH * scale,
            math.sqrt(_MAX_TERM_BYTES / _estimate_term_bytes(self._model)),
        )
        length = round(max(length, _MIN_TILE_LENGTH) / rule.multiple) * rule.multiple
        axes = (TileAxis(source_length, scale, length, rule.multiple) for source_length in size)
        # Each new size builds and traces a model, so small images share a few sizes.
        quantum = length if has_attention else _SMALL_TILE_QUANTUM
        height, width = (
            axis.get_balanced_tile_length()
            if axis.tile_count > 2
            else min(length, math.ceil(axis.get_balanced_tile_length() / quantum) * quantum)
            for axis in axes
        )
        return height, width

    def _create_network(self, tile_size: tuple[int, int]) -> ModelTileNetwork:
        model = self._model.with_image_size(tile_size) if hasattr(self._model, "preset") else self._model
        return ModelTileNetwork(model, tile_size)


def get_working_scale(model: keras.Model, size: tuple[int, int]) -> float:
    """Return the factor by which `model` scales the sides of an image of `size` when it does not use tiles."""
    return math.sqrt(math.prod(_get_size_rule(model)(size)) / math.prod(size))


def get_training_scale(model: keras.Model) -> float | None:
    """Return `get_working_scale` for the model's training frames, or None if their size is unknown."""
    return get_working_scale(model, model.frame_size) if model.frame_size else None


def is_shrunk_excessively(model: keras.Model, size: tuple[int, int]) -> bool:
    """Return whether `model` shrinks an image of `size` over three times as much as it shrank its training frames."""
    training_scale = min(1, get_working_scale(model, model.frame_size or _ASSUMED_FRAME_SIZE))
    return get_working_scale(model, size) * _MAX_RELATIVE_SHRINKAGE < training_scale


def _get_size_rule(model: keras.Model) -> WorkingSize:
    return model.preset.size if hasattr(model, "preset") else _DEFAULT_SIZE.with_fixed_size(model.image_size)


def _estimate_term_bytes(model: keras.Model) -> int:
    """Return the bytes of terms per pixel of a tile, rounded up."""
    if not hasattr(model, "preset"):
        return 4 * len(model.classes)
    rule, energies = model.preset.size, model.get_energies(model.output)
    node_length = model.preset.sampling.stride * rule.multiple / (rule.cell or rule.multiple)
    terms = [
        term for name, term in energies.terms.items() if name != "tables" or not energies.has_shared_tables
    ]
    return math.ceil(4 * sum(math.prod(term.shape[3:]) for term in terms) / node_length**2)
