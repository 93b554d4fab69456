"""A model whose energy is defined on a regular grid over the image, built from a `ModelPreset`."""

import math
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from agriseg_tf import layers, losses
from agriseg_tf.classes import ClassSet
from agriseg_tf.data import Dataset
from agriseg_tf.errors import UsageError
from agriseg_tf.io.paths import PathLike
from agriseg_tf.models.base import ALLOWED_CLASSES, Outputs, SegmentationModel, get_class_count
from agriseg_tf.models.fit_defaults import use_float32_policy
from agriseg_tf.models.presets.config import ModelPreset, add_band_stages
from agriseg_tf.models.presets.distillation import compute_distillation_loss, mask_unknown_classes
from agriseg_tf.pipeline.data_loader import DataLoader
from agriseg_tf.pipeline.preprocessing import LazyBatch
from agriseg_tf.pipeline.transforms import TEACHER
from agriseg_tf.resizing import get_spatial_size, resize_labels
from agriseg_tf.runtime.bands import BandSet

# A preset's `steps` applies to a training set of this many frames.
_REFERENCE_FRAME_COUNT = 400
# The weight, in that count, of a frame that only a teacher has labelled.
_PSEUDO_LABELED_FRAME_WEIGHT = 0.75


class GridModel(SegmentationModel):
    """A segmentation model built from a preset. Its layer "network" holds every weight that `fit` trains."""

    image_size: Any

    @use_float32_policy()
    def __init__(
        self,
        classes: ClassSet,
        class_frequencies: ArrayLike | None,
        preset: ModelPreset,
        weights: PathLike | None,
        name: str | None,
        bands: BandSet | None = None,
    ) -> None:
        class_count, stages = get_class_count(classes), preset.create_stages(preset.size)
        input_names = [name for stage in stages for name in stage.outputs]
        if bands is not None:
            if not isinstance(bands, BandSet) or not bands.ranges:
                raise UsageError(
                    f"`bands` is {bands!r:.200}, but must be `data.bands`, which has measured ranges."
                )
            stages = add_band_stages(stages, bands)
        batch = LazyBatch(stages, {"images": keras.Input((None, None, len(bands) if bands else 3))})
        inputs = {
            name: keras.Input(batch[name].shape[1:], dtype=batch[name].dtype, name=name)
            for name in input_names
        }
        unary, features = preset.build_network(inputs, class_count, preset.size)
        outputs = {"unary": layers.ClassBias(name="class_bias")(unary)}
        if preset.build_pairwise_terms:
            outputs.update(preset.build_pairwise_terms(features, class_count))
        network = keras.Model(inputs, outputs, name="network")
        super().__init__(
            DataLoader(
                classes,
                stages,
                preset.sampling.entries,
                preset.size,
                preset.sampling,
                preset.batch_size,
                bands,
            ),
            lambda sample, training: network({name: sample[name] for name in input_names}, training=training),
            class_frequencies,
            learning_rate=preset.learning_rate,
            optimizer=preset.optimizer,
            weights=weights,
            name=name,
        )
        self.preset, self.upsampling_block_size, self.image_size = (
            preset,
            preset.upsampling_block_size,
            preset.size.fixed,
        )

    def compute_frame_losses(self, masks: tf.Tensor, outputs: Outputs) -> tf.Tensor:
        energies, loss = self.get_energies(outputs), self.preset.loss
        masks = resize_labels(masks, get_spatial_size(energies.unary))
        auxiliary_losses = 0.0
        if TEACHER in outputs:
            teacher_scores = tf.cast(outputs[TEACHER], tf.float32)
            energies = replace(energies, unary=mask_unknown_classes(energies.unary, teacher_scores))
            weights = losses.class_weights(self.class_frequencies, loss.weight_power)
            auxiliary_losses = compute_distillation_loss(masks, energies.unary, teacher_scores, weights)
        if ALLOWED_CLASSES in outputs:
            allowed = tf.image.resize(
                tf.cast(outputs[ALLOWED_CLASSES], tf.uint8), get_spatial_size(masks), "nearest"
            )
            auxiliary_losses += losses.allowed_class_loss(masks, outputs["unary"], allowed)
        if energies.has_edges:
            return auxiliary_losses + loss.compute_structured_loss(masks, energies, self.class_frequencies)
        return auxiliary_losses + loss.compute_unary_loss(masks, energies.unary, self.class_frequencies)

    def get_default_epoch_count(self, data: Dataset, steps_per_epoch: int) -> int:

        frame_count = sum(
            1 if frame.has_mask else _PSEUDO_LABELED_FRAME_WEIGHT for frame in data.frames("train")
        )
        if self.preset.sampling.crop_size and self.image_size:
            # The number of crops that cover a frame is proportional to the working area.
            frame_count *= max(math.prod(self.image_size) / self.preset.size.area, self.preset.min_area_ratio)
        scale = np.clip(math.sqrt(frame_count / _REFERENCE_FRAME_COUNT), 0.1, 4)
        return max(1, round(self.preset.steps * scale / steps_per_epoch))

    def get_resized_config(self, image_size: tuple[int, int]) -> dict[str, Any]:
        if self.preset.has_size_dependent_weights:
            raise UsageError(
                f"This model's dense layers were trained at {self.image_size[0]}x{self.image_size[1]} and cannot run "
                f"at {image_size[0]}x{image_size[1]}. Omit `image_size`, or train a model at that size."
            )
        return super().get_resized_config(image_size)

    def get_config(self) -> dict[str, Any]:
        bands = {"bands": self.bands.get_config()} if self.bands else {}
        return super().get_config() | {"image_size": self.image_size} | bands
