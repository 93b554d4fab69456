"""Cogswell and Batra's system: a coarse network chooses among diverse segmentations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from agriseg_tf import layers, losses
from agriseg_tf.backbones.dinov2 import PATCH_SIZE, DinoV2
from agriseg_tf.classes import ClassSet
from agriseg_tf.data import Dataset, Frame
from agriseg_tf.errors import DataError
from agriseg_tf.inference.input_validation import to_sample, translate_tf_errors, validate_sample
from agriseg_tf.inference.reranking import count_classes_per_patch, reranking_costs, select_best_proposal
from agriseg_tf.io.paths import PathLike
from agriseg_tf.metrics.confusion import compute_confusion_matrix, compute_overall_scores
from agriseg_tf.models.base import Outputs, SegmentationModel, get_class_count
from agriseg_tf.models.fit_defaults import use_float32_policy
from agriseg_tf.models.presets.config import Tensors, create_resize_stages
from agriseg_tf.models.reranker.proposals import (
    FEATURE_CHANNELS,
    Proposals,
    ScoredSegments,
    compute_diverse_segmentations,
    sample_frames_with_progress,
)
from agriseg_tf.pipeline.cached_reader import StageReader
from agriseg_tf.pipeline.crop_sampler import SamplingConfig
from agriseg_tf.pipeline.data_loader import DataLoader
from agriseg_tf.pipeline.preprocessing import LazyBatch, Stage
from agriseg_tf.resizing import WorkingSize, get_spatial_size, resize_labels

GRID_SIZE = 13, 13
#: The values of λ that `prepare` tries.
DIVERSITIES = 0.02, 0.04, 0.07, 0.1, 0.15, 0.25

_AREA = 224 * 336
# Training masks have about this many pixels, which is 100 for each soft target.
_MASK_AREA = 130 * 130
_DROPOUT = 0.3
_WEIGHT_POWER = 0.25
_BATCH_SIZE = 8
_STEPS = 900
_DIVERSITY_FRAMES = 200
# A class bias is in logits. A bias of this size changes O2P's predicted IoU by 1.
_LOGITS_PER_OVERLAP = 10.0
_SEGMENTS = "regions", "segments", "overlaps"


class Ranking(NamedTuple):
    """(B, M) each: the proposals' indices from best to worst, and their costs in input order."""

    order: np.ndarray
    costs: np.ndarray


@keras.saving.register_keras_serializable(package="agriseg_tf")
class CoarseReranker(SegmentationModel):
    """CPMC, O2P and DivMBest propose ten segmentations, and a network's 13×13 prediction chooses one.

    `prepare` trains the proposing stages, and `fit` the network. Calling the model returns "unary", the
    network's costs (B, 13, 13, L), and "proposals", (B, 10, h, w) labels at the working size. Training computes no
    proposals, so the training metrics of `fit` are the network's alone, and validation metrics the full system's.

    Args:
        classes: Such as `data.classes`. A class named "background" gets the paper's penalty.
        class_frequencies: Such as `data.class_frequencies()`. None weights all classes equally.
        image_size: The working (height, width), rounded to multiples of 14. By default each image keeps its aspect
            ratio, at the area of 224×336.
        weights: "pretrained" for DINOv2's default weights from the hub, another hub model's name, a local directory
            with `model.safetensors`, or None to load none.

    Reference:
        Cogswell and Batra, "Semantic segmentation with deep learning".
    """

    family = "reranker"

    @use_float32_policy()
    def __init__(
        self,
        classes: ClassSet,
        class_frequencies: ArrayLike | None = None,
        *,
        image_size: tuple[int, int] | None = None,
        weights: PathLike | None = "pretrained",
        name: str | None = None,
    ) -> None:
        class_count, size = (
            get_class_count(classes),
            WorkingSize(_AREA, PATCH_SIZE).with_fixed_size(image_size),
        )
        scorer, proposal_layer = (
            ScoredSegments(class_count, name="scored_segments"),
            Proposals(name="proposals"),
        )
        coarse, bias = _build_coarse_network(class_count), layers.ClassBias(name="class_bias")

        def run_network(sample: Tensors, training: bool | None) -> Outputs:
            outputs = {"unary": bias(coarse(sample["pooled"], training=training), training=training)}
            # Proposals are slow and have no gradient, and a training sample has no "images" to compute them from.
            if not training and "images" in sample:
                regions, segments, overlaps = (sample[name] for name in _SEGMENTS)
                overlaps = bias(overlaps * -_LOGITS_PER_OVERLAP, training=training) / -_LOGITS_PER_OVERLAP
                outputs["proposals"] = proposal_layer(regions, segments, overlaps)
            return outputs

        stages, mask_size = _create_stages(size, scorer), WorkingSize(_MASK_AREA, GRID_SIZE[0])
        data_loader = DataLoader(
            classes, stages, ("pooled", *_SEGMENTS), mask_size, SamplingConfig(("pooled",)), _BATCH_SIZE
        )
        super().__init__(
            data_loader, run_network, class_frequencies, learning_rate=2e-3, weights=weights, name=name
        )
        self.image_size = size.fixed
        names = [name.casefold() for name in classes.names]
        self.background = names.index("background") if "background" in names else None
        self._coarse = tf.function(
            lambda images: run_network(
                {"pooled": LazyBatch(stages, validate_sample(images))["pooled"]}, False
            )["unary"],
            input_signature=[tf.TensorSpec((None, None, None, 3))],
        )

    def compute_frame_losses(self, masks: tf.Tensor, outputs: Outputs) -> tf.Tensor:
        """Return the cross-entropy against each patch's class fractions, weighted by its non-void pixel count."""
        counts = count_classes_per_patch(masks, len(self.classes), GRID_SIZE)
        weights = losses.class_weights(self.class_frequencies, _WEIGHT_POWER)
        costs = counts * weights * -tf.nn.log_softmax(-outputs["unary"])
        return tf.reduce_sum(costs, (1, 2, 3)) / tf.maximum(tf.reduce_sum(counts, (1, 2, 3)), 1)

    def solve_labels(self, outputs: Outputs) -> tf.Tensor:
        if "proposals" not in outputs:
            return super().solve_labels(outputs)
        return select_best_proposal(
            tf.nn.softmax(-outputs["unary"]), outputs["proposals"], background=self.background
        )

    def project_to_grid(self, outputs: Outputs, nodes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.image.resize(outputs["unary"], get_spatial_size(nodes)), nodes

    @translate_tf_errors
    def coarse(self, images: ArrayLike) -> np.ndarray:
        """Run the coarse network alone. `plot.coarse` displays the result.

        Args:
            images: RGB (B, H, W, 3) from 0 to 255.

        Returns:
            Class probabilities, (B, 13, 13, L).

        Raises:
            UsageError: If `images` has the wrong shape or range.
        """
        return tf.nn.softmax(-self._coarse(to_sample(np.asarray(images, np.float32))["images"])).numpy()

    def rerank(self, images: ArrayLike, proposals: ArrayLike) -> Ranking:
        """Rank segmentations from any source by their divergence from the coarse prediction.

        Args:
            images: RGB (B, H, W, 3) from 0 to 255.
            proposals: (B, M, h, w) class indices at any size, with 255 as void.

        Returns:
            The order of each image's proposals, and their costs.

        Raises:
            UsageError: If `images` has the wrong shape or range.
        """
        costs = reranking_costs(self.coarse(images), proposals, background=self.background).numpy()
        return Ranking(np.argsort(costs, -1, kind="stable"), costs)

    @property
    def diversity(self) -> float:
        """DivMBest's λ, as `prepare` chose it."""
        return float(self.get_layer("proposals").diversity.numpy())

    @property
    def is_prepared(self) -> bool:
        return self.diversity > 0

    def prepare(self, data: Dataset) -> None:
        """Fit CPMC's ranker and O2P on "train", and select λ on "val", or on "train" if there is no "val"."""
        self.data_loader.check_classes(data)
        self.get_layer("scored_segments").fit_regressors(
            _get_labeled_frames(data, "train"), StageReader(self.data_loader.stages)
        )
        validation_frames = _get_labeled_frames(data, "val" if data.splits.get("val") else "train")
        self.get_layer("proposals").diversity.assign(self._select_diversity(validation_frames))

    def _select_diversity(self, frames: Sequence[Frame]) -> float:
        """Return the λ with the highest mIoU after re-ranking by the masks' 13×13 class fractions."""
        class_count, reader = len(self.classes), StageReader(self.data_loader.stages)

        @tf.function(reduce_retracing=True, autograph=False)
        def compute_confusion(scored_segments: Outputs, masks: tf.Tensor, diversity: tf.Tensor) -> tf.Tensor:
            proposals = compute_diverse_segmentations(**scored_segments, diversity=diversity)
            pixel_counts = count_classes_per_patch(masks, class_count, GRID_SIZE)
            fractions = tf.math.divide_no_nan(pixel_counts, tf.reduce_sum(pixel_counts, -1, keepdims=True))
            best = select_best_proposal(fractions, proposals, background=self.background)
            return compute_confusion_matrix(masks, resize_labels(best, get_spatial_size(masks)), class_count)

        totals = np.zeros((len(DIVERSITIES), class_count, class_count), np.int64)
        for frame in sample_frames_with_progress(frames, _DIVERSITY_FRAMES, "DivMBest"):
            scored_segments = {name: tf.constant(x[None]) for name, x in reader(frame, _SEGMENTS).items()}
            masks = tf.constant(frame.mask()[None], tf.int32)
            totals += np.stack(
                [compute_confusion(scored_segments, masks, tf.constant(value)) for value in DIVERSITIES]
            )
        return DIVERSITIES[np.argmax([compute_overall_scores(total)["mean_iou"] for total in totals])]

    def get_default_epoch_count(self, data: Dataset, steps_per_epoch: int) -> int:
        return int(np.clip(round(_STEPS / steps_per_epoch), 8, 100))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"image_size": self.image_size}


def _create_stages(size: WorkingSize, scorer: ScoredSegments) -> list[Stage]:
    encoder = DinoV2()
    cache_options: dict[str, Any] = {"is_cached": True, "dynamic_shape": True}

    def encode(pixels: tf.Tensor) -> tf.Tensor:
        # float16 halves the cache. Rounding in the stage itself makes cached and recomputed features identical.
        return keras.ops.cast(encoder(pixels), "float16")

    return [
        *create_resize_stages(size),
        Stage(("features",), encode, ("pixels",), None, (encoder,), **cache_options),
        Stage(("pooled",), _PoolToGrid(name="pool"), ("features",), GRID_SIZE, (), **cache_options),
        Stage(_SEGMENTS, scorer, ("pixels", "features"), None, (scorer,), **cache_options),
    ]


def _build_coarse_network(class_count: int) -> keras.Model:
    x = features = keras.Input((*GRID_SIZE, FEATURE_CHANNELS))
    for number in (1, 2):
        x = keras.layers.Conv2D(128, 3, padding="same", activation="relu", name=f"coarse{number}")(
            _ResumableDropout(_DROPOUT)(x)
        )
    unary = layers.ClassScores(class_count, name="coarse_scores_13")(_ResumableDropout(_DROPOUT)(x))
    return keras.Model(features, unary, name="coarse")


class _PoolToGrid(keras.layers.Layer):
    def call(self, features: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(features, GRID_SIZE, "area")

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape[0], *GRID_SIZE, shape[3]


class _ResumableDropout(keras.layers.Dropout):
    """Dropout that saves its random state. Keras's does not, so a resumed run would repeat its masks."""

    def save_own_variables(self, store: Any) -> None:
        store["state"] = self.seed_generator.state.numpy()

    def load_own_variables(self, store: Any) -> None:
        self.seed_generator.state.assign(np.asarray(store["state"]))


def _get_labeled_frames(data: Dataset, split: str) -> list[Frame]:
    if frames := [frame for frame in data.frames(split) if frame.pixel_counts[: len(data.classes)].any()]:
        return frames
    raise DataError(
        f"Every {split} mask of {data.root or 'the dataset'} is void. Label some of their pixels."
    )
