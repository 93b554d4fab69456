"""Houthooft's superpixel model: a unary CNN, and a 2-table SSVM on its probabilities."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from agriseg_tf import layers, losses
from agriseg_tf.classes import ClassSet
from agriseg_tf.data import Dataset, Frame
from agriseg_tf.data.splits import split_held_out
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.paths import PathLike
from agriseg_tf.layers.superpixels import broadcast_to_pixels, compute_majority_labels
from agriseg_tf.models.base import Outputs, SegmentationModel, get_class_count
from agriseg_tf.models.fit_defaults import use_float32_policy
from agriseg_tf.models.houthooft.superpixel_stages import ENTRIES, SuperpixelStages
from agriseg_tf.models.houthooft.two_tables import TwoTables
from agriseg_tf.models.presets.config import Tensors, compute_miss_costs
from agriseg_tf.pipeline.crop_sampler import SamplingConfig
from agriseg_tf.pipeline.data_loader import DataLoader
from agriseg_tf.resizing import WorkingSize

# Neighbours are found through matrices of N × N.
MAX_SUPERPIXELS = 2000
_SIZE, _SUPERPIXELS = (320, 640), 600
_WEIGHT_POWER = 0.5
_BATCH_SIZE, _LEARNING_RATE, _STEPS = 4, 0.03, 200
# Few frames are held out, so an epoch repeats them up to this count.
_FRAMES_PER_EPOCH = 160
# Frames are held out from every chunk of this size, since in file order a class may occur in one stretch only.
_SPLIT_CHUNK_SIZE = 32


@keras.saving.register_keras_serializable(package="agriseg_tf")
class SuperpixelSSVM(SegmentationModel):
    """A CNN classifies each SLIC superpixel, and an SSVM labels them jointly with their first and second neighbours.

    `prepare` trains the codebooks and the CNN on about 85% of the training frames. `fit` then trains the SSVM
    alone, and `batches` returns the remaining frames, because the CNN is overconfident on its training frames.
    Plain arrays for `fit` should likewise be unseen by the CNN.

    Calling the model returns the solver's "unary", "tables", "weights" and "edges", and "regions", each pixel's node.

    Args:
        classes, class_frequencies: As for `DeepSSVM`.
        image_size: The (height, width) to which every image is resized: (320, 640) by default, and rounded to
            multiples of 16.
        superpixels: The maximum count per frame. By default 600 at that size, and proportional to the area.
        weights: For the ImageNet classifier: "pretrained", a hub model's name, a local directory, or None.
        transfer: Adds that classifier's output for each superpixel to the CNN's inputs.

    Raises:
        UsageError: If an argument is invalid.

    Example:
        >>> from agriseg_tf.data import synthetic
        >>> data = synthetic(4, 1, 1)
        >>> model = SuperpixelSSVM(data.classes, data.class_frequencies(), image_size=(32, 64))
        >>> model.is_prepared
        False
    """

    family = "superpixel-ssvm"
    stages: SuperpixelStages
    image_size: tuple[int, int]
    transfer: bool

    @use_float32_policy()
    def __init__(
        self,
        classes: ClassSet,
        class_frequencies: ArrayLike | None = None,
        *,
        image_size: tuple[int, int] | None = None,
        superpixels: int | None = None,
        weights: PathLike | None = "pretrained",
        transfer: bool = False,
        name: str | None = None,
    ) -> None:
        working_size = WorkingSize(math.prod(_SIZE), 16).with_fixed_size(image_size or _SIZE)
        num_classes, size = get_class_count(classes), working_size((1, 1))
        if superpixels is None:
            superpixels = min(MAX_SUPERPIXELS, round(_SUPERPIXELS * math.prod(size) / math.prod(_SIZE)))
        if not (isinstance(superpixels, numbers.Integral) and 1 <= superpixels <= MAX_SUPERPIXELS):
            raise UsageError(f"superpixels is {superpixels}, but must be an int from 1 to {MAX_SUPERPIXELS}.")
        stages = SuperpixelStages(num_classes, size, int(superpixels), transfer)
        tables, bias = TwoTables(num_classes, name="two_tables"), layers.ClassBias(name="class_bias")

        def run_network(sample: Tensors, training: bool | None) -> Outputs:
            outputs = tables(sample["probabilities"], sample["regions"])
            return outputs | {
                "unary": bias(outputs["unary"], training=training),
                "regions": sample["regions"],
            }

        sampling = SamplingConfig(ENTRIES, random_flip=False, select_frames=_get_ssvm_frames)
        data_loader = DataLoader(classes, stages.stages, ENTRIES, working_size, sampling, _BATCH_SIZE)
        super().__init__(
            data_loader,
            run_network,
            class_frequencies,
            learning_rate=_LEARNING_RATE,
            weights=weights,
            name=name,
        )
        self.stages, self.image_size, self.transfer = stages, size, transfer

    @property
    def cnn(self) -> keras.Model:
        """The unary CNN, which takes windows. See `build_unary_cnn`, and `without_ssvm` for full frames."""
        return self.stages.classifier.cnn

    @property
    def is_prepared(self) -> bool:
        return bool(self.stages.classifier.steps.numpy())

    def prepare(self, data: Dataset, *, steps: int | None = None) -> None:
        """Fit the codebooks and train the CNN. A model that has both, as after `inherit`, only trains its CNN further.

        Args:
            data: The dataset, of which "train" is used.
            steps: The CNN's training steps. By default 4000 for 300 frames.

        Raises:
            UsageError: If `steps` is below 1.
            DataError: If the classes of `data` differ from the model's, or all its training masks are void.
        """
        if steps is not None and steps < 1:
            raise UsageError(f"steps is {steps}, but must be 1 or more, or None for the default.")
        self.data_loader.check_classes(data)
        self.stages.fit_stages(
            split_training_frames(data)[0], losses.class_weights(self.class_frequencies, _WEIGHT_POWER), steps
        )

    def without_ssvm(self) -> SuperpixelSSVM:
        """Return a copy of the model in which each superpixel keeps the CNN's most probable class."""
        copy = self.from_config(self.get_config())
        copy.set_weights(self.get_weights())
        for weight in copy.get_layer("two_tables").weights:
            weight.assign(tf.zeros(weight.shape))
        return copy

    def compute_frame_losses(self, masks: tf.Tensor, outputs: Outputs) -> tf.Tensor:
        ground_truth = compute_majority_labels(
            outputs["regions"], masks, self.stages.count, len(self.classes)
        )
        delta = compute_miss_costs(self.class_frequencies, _WEIGHT_POWER)
        return losses.structured_hinge(ground_truth, **self.get_energies(outputs).terms, delta=delta)

    def project_to_grid(self, outputs: Outputs, nodes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return broadcast_to_pixels(outputs["regions"], outputs["unary"]), broadcast_to_pixels(
            outputs["regions"], nodes
        )

    def get_default_epoch_count(self, data: Dataset, steps_per_epoch: int) -> int:
        return int(np.clip(round(_STEPS / steps_per_epoch), 1, 10))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "image_size": self.image_size,
            "superpixels": self.stages.count,
            "transfer": self.transfer,
        }


def split_training_frames(data: Dataset) -> tuple[list[Frame], list[Frame]]:
    """Split the labelled training frames into the CNN's and the SSVM's.

    Each part has every class, or its stage would learn never to predict it. A class that occurs in only one frame
    therefore puts that frame in both parts.
    """
    frame_classes = {
        frame: set(np.flatnonzero(frame.pixel_counts[: len(data.classes)]).tolist())
        for frame in data.frames("train")
    }
    frames = [frame for frame in frame_classes if frame_classes[frame]]
    if not frames:
        raise DataError(f"Every training mask of {data.root or 'the dataset'} is void. Label some pixels.")
    parts: tuple[list[Frame], list[Frame]] = [], []
    for start in range(0, len(frames), _SPLIT_CHUNK_SIZE):
        for part, chunk_frames in zip(
            parts, split_held_out(frames[start : start + _SPLIT_CHUNK_SIZE]), strict=True
        ):
            part += chunk_frames

    def collect_classes(part: Sequence[Frame]) -> set[int]:
        return set().union(*(frame_classes[frame] for frame in part))

    for target, source in (parts, parts[::-1]):
        while missing := collect_classes(source) - collect_classes(target):
            frame = max(source, key=lambda frame: len(frame_classes[frame] & missing))
            target.append(frame)
            if frame_classes[frame] <= collect_classes([other for other in source if other is not frame]):
                source.remove(frame)
    return parts


def _get_ssvm_frames(data: Dataset) -> list[Frame]:
    frames = split_training_frames(data)[1]
    return frames * min(8, math.ceil(_FRAMES_PER_EPOCH / len(frames)))
