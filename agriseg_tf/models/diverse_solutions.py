"""Diverse labellings of a frame, from DivMBest on a model's energy."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from agriseg_tf.errors import DataError
from agriseg_tf.inference.divmbest import (
    check_diversity_options,
    disagreement,
    div_m_best,
    diverse_labellings,
)
from agriseg_tf.inference.input_validation import to_sample
from agriseg_tf.models.base import SegmentationModel
from agriseg_tf.resizing import get_spatial_size

MAX_LABEL_COUNT = 500_000_000


class Alternatives(NamedTuple):
    """M labellings of each of B frames.

    Attributes:
        labels: int32 (B, M, H, W). The first equals the result of `predict`.
        disagreement: (B, H, W), the fraction of the other labellings that differ from the first.
    """

    labels: np.ndarray
    disagreement: np.ndarray


def check_label_count(count: int, pixels: int, source: object) -> None:
    """Raise a `DataError` that names `source` if `count` labellings of `pixels` exceed `MAX_LABEL_COUNT`."""
    if count * pixels > MAX_LABEL_COUNT:
        raise DataError(
            f"{source}: {count} labellings of {pixels / 1e6:.1f} megapixels are over the limit of "
            f"{MAX_LABEL_COUNT // 10**6} in all. Request fewer, or downscale the image."
        )


def create_alternatives_solver(model: SegmentationModel) -> Callable[[ArrayLike, int, float], Alternatives]:
    """Return `solve(images, count, diversity)` for a model whose outputs are the arguments of `ops.alpha_expansion`."""

    @tf.function(reduce_retracing=True)
    def solve_graph(images: tf.Tensor, count: int, diversity: tf.Tensor) -> tf.Tensor:
        outputs = model(images, training=False)
        energies = model.get_energies(outputs)
        if energies.needs_plain_moves:
            labellings = div_m_best(
                lambda unary, previous_labels: replace(energies, unary=unary).minimize(previous_labels),
                energies.unary,
                count,
                diversity,
            )
        else:
            labellings = diverse_labellings(**energies.terms, count=count, diversity=diversity)
        postprocessors = (
            model.create_postprocessor(outputs, nodes) for nodes in tf.unstack(labellings, count, 1)
        )
        return tf.stack(
            [postprocessor.compute_labels(get_spatial_size(images)) for postprocessor in postprocessors], 1
        )

    def solve_alternatives(images: ArrayLike, count: int, diversity: float) -> Alternatives:
        check_diversity_options(count, diversity)
        batch = to_sample(tf.convert_to_tensor(images), model.bands)["images"]
        check_label_count(count, batch.shape[:3].num_elements(), "The batch")
        labels = solve_graph(batch, int(count), tf.constant(diversity, tf.float32)).numpy()
        return Alternatives(labels, disagreement(labels))

    return solve_alternatives
