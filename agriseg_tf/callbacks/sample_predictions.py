"""Select a few frames from the inputs of `fit`, and predict them for TensorBoard."""

import time
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from agriseg_tf import losses
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.energies import Energies
from agriseg_tf.inference.graph import InferenceGraph
from agriseg_tf.inference.input_validation import to_sample
from agriseg_tf.models import SegmentationModel
from agriseg_tf.resizing import get_spatial_size, resize_images, resize_labels

_SAMPLE_FRAME_COUNT = 3
_MAX_DISPLAY_WIDTH = 480
_MAX_BATCH_COUNT = 24


def select_sample_frames(source: Any) -> list[tuple[Any, Any]]:
    """Return a few (inputs, masks), as batches of one, from arrays or from the first batches of a pipeline.

    The inputs keep their entries, so cached features still skip the encoder. A generator can be read only once, so
    it yields no frames.
    """

    def select_frame(batch: Any, index: int) -> tuple[Any, Any]:
        return tf.nest.map_structure(
            lambda x: tf.constant(np.asarray(x[index : index + 1])), tuple(batch[:2])
        )

    if isinstance(source, tuple | list) and source[1] is not None:
        return [
            select_frame(source, index) for index in sample_evenly(range(len(source[1])), _SAMPLE_FRAME_COUNT)
        ]
    pipeline = source[0] if isinstance(source, tuple | list) else source
    if isinstance(pipeline, keras.utils.PyDataset):
        return [
            select_frame(pipeline[index], 0)
            for index in sample_evenly(range(pipeline.num_batches or 1), _SAMPLE_FRAME_COUNT)
        ]
    if not isinstance(pipeline, tf.data.Dataset):
        return []
    count = int(pipeline.cardinality())
    batch_indices = sample_evenly(
        range(min(count, _MAX_BATCH_COUNT) if count > 0 else _SAMPLE_FRAME_COUNT), _SAMPLE_FRAME_COUNT
    )
    return [
        select_frame(batch, 0)
        for index, batch in enumerate(pipeline.take(batch_indices[-1] + 1))
        if index in batch_indices
    ]


class SamplePrediction(NamedTuple):
    """One frame's image, mask and labels at display size, its energy terms, and scalar statistics of its edges."""

    image: np.ndarray
    mask: np.ndarray
    labels: np.ndarray
    energies: Energies
    scalars: dict[str, float]


def predict_sample(model: SegmentationModel, inputs: Any, masks: tf.Tensor) -> SamplePrediction:
    """Predict a batch of one frame, and measure what the pairwise terms change."""
    images, masks = (
        InferenceGraph(model).compute_view(to_sample(inputs, model.bands)),
        tf.cast(tf.reshape(masks, masks.shape[:3]), tf.int32),
    )
    height, width = get_spatial_size(images)
    size = max(1, height * min(width, _MAX_DISPLAY_WIDTH) // width), min(width, _MAX_DISPLAY_WIDTH)

    # Run eagerly, since tracing the model again would take longer than these few calls.
    outputs = model(inputs, training=False)
    start = time.perf_counter()
    nodes = model.solve_labels(outputs)
    seconds = time.perf_counter() - start
    labels, energies, scalars = (
        model.create_postprocessor(outputs, nodes).compute_labels(size),
        model.get_energies(outputs),
        {},
    )
    if energies.has_edges:
        unary_labels = model.create_postprocessor(outputs, energies.minimize_unary()).compute_labels(size)
        scalars = {"pixels_changed": float(np.mean(labels != unary_labels)), "solver_ms": 1000 * seconds}
        if energies.is_grid:
            grid_masks = resize_labels(masks, get_spatial_size(energies.unary))
            scalars["hinge"] = float(losses.structured_hinge(grid_masks, **energies.terms)[0])
    image = np.clip(resize_images(images, size)[0], 0, 255).astype(np.uint8)
    return SamplePrediction(
        image, resize_labels(masks, size)[0].numpy(), labels[0].numpy(), energies, scalars
    )
