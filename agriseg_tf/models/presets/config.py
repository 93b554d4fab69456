"""The configuration types that define a grid model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agriseg_tf import layers, losses
from agriseg_tf.energies import Energies
from agriseg_tf.layers.bands import get_view_channels
from agriseg_tf.models.optimizers import AnnealedAdam
from agriseg_tf.pipeline.crop_sampler import SamplingConfig
from agriseg_tf.pipeline.preprocessing import Stage
from agriseg_tf.resizing import WorkingSize
from agriseg_tf.runtime.bands import BandSet

Tensors = Mapping[str, Any]
#: The outputs of the stages that `add_band_stages` adds.
BAND_ENTRIES = "channels", "view"


@dataclass(frozen=True)
class GridLoss:
    """The paper's losses. Each method takes masks on the grid and class frequencies, and returns a loss per frame.

    Attributes:
        weight_power: Cross-entropy weights a class by `frequency ** -weight_power`.
    """

    weight_power: float

    def compute_unary_loss(self, masks: tf.Tensor, unary: tf.Tensor, frequencies: np.ndarray) -> tf.Tensor:
        """Return the class-weighted cross-entropy."""
        return losses.cross_entropy(masks, unary, losses.class_weights(frequencies, self.weight_power))

    def compute_structured_loss(
        self, masks: tf.Tensor, energies: Energies, frequencies: np.ndarray
    ) -> tf.Tensor:
        """Return the structured hinge, in which a misclassified pixel costs the inverse of its class frequency."""
        return losses.structured_hinge(masks, **energies.terms, delta=compute_miss_costs(frequencies, 1.0))


@dataclass(frozen=True)
class ModelPreset:
    """Everything that distinguishes one grid model from another.

    Attributes:
        size: The default working size.
        create_stages: Maps the working size to the frozen stages that compute the network's inputs from "images".
        build_network: Maps those inputs, the class count and the working size to the unaries (B, h, w, L) and a
            feature map on the same grid.
        build_pairwise_terms: Maps that feature map and the class count to the solver's "tables" and any "weights".
        steps: The default number of training steps for a few hundred frames.
        min_area_ratio: `steps` scales with the square root of the working area over the default area. This is the
            lower bound of that ratio.
        upsampling_block_size: See `inference.postprocessing.Postprocessor`.
        has_size_dependent_weights: Whether the shapes of the weights depend on the working size.
    """

    size: WorkingSize
    create_stages: Callable[..., list[Stage]]
    build_network: Callable[[Tensors, int, WorkingSize], tuple[keras.KerasTensor, keras.KerasTensor]]
    build_pairwise_terms: Callable[[keras.KerasTensor, int], Tensors] | None
    sampling: SamplingConfig
    loss: GridLoss
    batch_size: int
    learning_rate: float
    steps: int
    upsampling_block_size: int = 1
    optimizer: type[AnnealedAdam] = AnnealedAdam
    has_size_dependent_weights: bool = False
    min_area_ratio: float = 1.0


def create_resize_stages(size: WorkingSize) -> list[Stage]:
    """Return the stage that every network has, which resizes "images" to its input "pixels"."""
    return [
        Stage(("pixels",), layers.ResizeImages(size.get_network_input_size, name="resize"), settings=size)
    ]


def add_band_stages(stages: list[Stage], bands: BandSet) -> list[Stage]:
    """Adapt `stages` to raw `bands`: "pixels" gets all normalized channels, and a frozen encoder the RGB view."""
    return [
        Stage(("channels",), layers.NormalizeBands(bands, name="normalize_bands"), settings=bands),
        Stage(("view",), get_view_channels, inputs=("channels",)),
        *map(_replace_stage_input, stages),
    ]


def _replace_stage_input(stage: Stage) -> Stage:
    source = "channels" if stage.outputs == ("pixels",) else "view"
    inputs = tuple(source if name == "images" else name for name in stage.inputs)
    return replace(
        stage, inputs=inputs, low_precision=stage.low_precision and _replace_stage_input(stage.low_precision)
    )


def compute_miss_costs(frequencies: np.ndarray, power: float) -> np.ndarray:
    """Return (L, L) hinge margins that depend only on the true class, as `frequencies ** -power`."""
    weights = losses.class_weights(frequencies, power)
    return weights[:, None] * (1 - np.eye(len(weights), dtype=np.float32))
