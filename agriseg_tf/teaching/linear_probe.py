"""A linear probe on frozen features: logistic regression on their principal components, fast enough for interaction."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from scipy import linalg, optimize, special

from agriseg_tf.data.dataset import Frame, hash_array
from agriseg_tf.io.paths import PathLike
from agriseg_tf.models.presets.dinov2 import ACCURATE
from agriseg_tf.pipeline.cache import PendingTasks
from agriseg_tf.pipeline.cached_reader import StageReader
from agriseg_tf.pipeline.preprocessing import find_producer_stage

#: The recommended number of frames from which a `LinearProbe` computes its principal components.
PCA_FRAME_COUNT = 12

# Tuned on training frames with the simulated user of the labelling benchmark.
_COMPONENT_COUNT = 384
_WHITENING_POWER = 0.2
_L2_PENALTY = 0.1
_BIAS_FEATURE = 0.3
# A prior p adds _PRIOR_WEIGHT * log(p + _PRIOR_FLOOR) to the logits. The floor lets a few labels overrule it.
_PRIOR_WEIGHT = 0.7
_PRIOR_FLOOR = 0.02
# These limits bound the time of a fit.
_MAX_PCA_ROWS = 8000
_MAX_COMPONENTS_PER_FRAME = 1000
_PIXELS_PER_CLASS = 8


class LinearProbe:
    """Maps features to unit-length embeddings by PCA, and embeddings to class logits.

    Args:
        sample: The (h, w, C) features of a few frames that represent the dataset.
        prior_classes: For each class, whether a prior model predicts it. If given, every fit and prediction needs
            that model's probabilities as `prior`, and the probe learns a correction to them.

    Attributes:
        embedding_size: The length of an embedding. Its last element is a constant, which acts as the bias.
    """

    def __init__(self, sample: Iterable[np.ndarray], prior_classes: Sequence[bool] = ()) -> None:
        rows = np.concatenate([grid.reshape(-1, grid.shape[2]) for grid in sample])
        rows = rows[np.random.default_rng(0).permutation(len(rows))[:_MAX_PCA_ROWS]].astype(np.float32)
        self._mean, channel_count = rows.mean(0), rows.shape[1]
        rows -= self._mean
        top_indices = max(0, channel_count - _COMPONENT_COUNT), channel_count - 1
        variances, axes = linalg.eigh(rows.T @ rows, subset_by_index=top_indices)
        self._projection = axes * variances.clip(1e-4 * variances[-1] + 1e-9) ** -_WHITENING_POWER
        self.embedding_size = axes.shape[1] + 1
        self._prior_indices = np.flatnonzero(prior_classes).astype(np.uint8)
        # The classes and their weights are one attribute, so that other threads see them replaced atomically.
        self._classifier = (
            self._prior_indices,
            np.zeros((self.embedding_size, len(self._prior_indices)), np.float32),
        )

    @property
    def key(self) -> tuple[str, ...]:
        """Digests of all parameters, for use in a cache key."""
        return tuple(map(hash_array, (self._mean, self._projection, *self._classifier)))

    def embed_features(self, features: np.ndarray) -> np.ndarray:
        """Map features of shape (..., C) to embeddings of shape (..., `embedding_size`)."""
        embeddings = np.full((*features.shape[:-1], self.embedding_size), _BIAS_FEATURE, np.float32)
        projected = (features.reshape(-1, len(self._mean)).astype(np.float32) - self._mean) @ self._projection
        norms = np.linalg.norm(projected, axis=1, keepdims=True).clip(1e-9)
        embeddings.reshape(-1, self.embedding_size)[:, :-1] = projected / norms
        return embeddings

    def compute_logits(
        self, embeddings: np.ndarray, prior: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the K known class indices, and their (..., K) logits for `embeddings` and their (..., L) `prior`."""
        class_indices, weights = self._classifier
        return class_indices, embeddings @ weights + self._compute_offsets(class_indices, prior)

    def fit(
        self,
        embeddings: np.ndarray,
        labels: np.ndarray,
        steps: int,
        sample_weights: np.ndarray | None = None,
        prior: np.ndarray | None = None,
    ) -> None:
        """Fit the classifier by L-BFGS, with a warm start from the previous fit.

        Args:
            embeddings: Of shape (N, `embedding_size`).
            labels: The N class indices.
            steps: The maximum number of iterations. A few suffice after a few new labels.
            sample_weights: The weight of each row, 1 by default.
            prior: The prior model's probabilities, of shape (N, L).
        """
        previous_indices, previous_weights = self._classifier
        class_indices = np.union1d(labels, self._prior_indices).astype(np.uint8)
        offsets = self._compute_offsets(class_indices, prior)
        one_hot = labels[:, None] == class_indices
        initial_weights = previous_weights @ (previous_indices[:, None] == class_indices).astype(float)
        row_weights = np.asarray(
            np.ones(len(labels)) if sample_weights is None else sample_weights, np.float32
        )[:, None]

        def compute_loss_and_gradient(flat_weights: np.ndarray) -> tuple[float, np.ndarray]:
            weights = flat_weights.reshape(initial_weights.shape).astype(np.float32)
            log_probabilities = special.log_softmax(embeddings @ weights + offsets, 1)
            residuals = row_weights * (np.exp(log_probabilities) - one_hot)
            gradient = embeddings.T @ residuals + _L2_PENALTY * weights
            log_likelihood = (row_weights * log_probabilities)[one_hot].sum(dtype=float)
            return _L2_PENALTY * flat_weights @ flat_weights / 2 - log_likelihood, gradient.ravel().astype(
                float
            )

        result = optimize.minimize(
            compute_loss_and_gradient,
            initial_weights.ravel(),
            method="L-BFGS-B",
            jac=True,
            options={"maxiter": steps},
        )
        self._classifier = class_indices, result.x.reshape(initial_weights.shape).astype(np.float32)

    def _compute_offsets(self, class_indices: np.ndarray, prior: np.ndarray | None) -> np.ndarray | float:
        if prior is None or not len(self._prior_indices):
            return 0.0
        # The columns of void and of classes that the prior model lacks are 0.
        selection = (np.arange(prior.shape[-1])[:, None] == class_indices).astype(np.float32)
        return _PRIOR_WEIGHT * np.log(prior @ selection + _PRIOR_FLOOR)


class FeatureReader:
    """Reads the default model's frozen features, through the same cache entries as its data loader.

    Args:
        weights: The source of the encoder's weights. By default they come from the hub.
    """

    def __init__(self, weights: PathLike | None = None) -> None:
        stages = ACCURATE.create_stages(ACCURATE.size)
        find_producer_stage(stages, "features").layers[0].load(weights)
        self._reader = StageReader(stages, for_training=True)

    def __call__(self, frame: Frame) -> np.ndarray:
        """Return the (h, w, C) features of the RGB view of `frame`."""
        return self._reader(frame.to_rgb(), ["features"])["features"]

    def list_pending_tasks(self, frames: Iterable[Frame]) -> PendingTasks:
        """Return a task for each of `frames` whose features are not cached."""
        return self._reader.list_pending_tasks(map(Frame.to_rgb, frames), ["features"])


def create_feature_reader(weights: PathLike | None = None) -> FeatureReader:
    """Load the default model's encoder from `weights`, or from the hub, and return a reader of its features."""
    return FeatureReader(weights)


def sample_training_pixels(labels: np.ndarray, unlabelled_value: int) -> np.ndarray:
    """Select one pixel of each connected labelled region, and a few of each class regardless of its area.

    Args:
        labels: Class indices of shape (H, W).
        unlabelled_value: The value of pixels that have no label.

    Returns:
        The (row, column) of each selected pixel, shape (N, 2).
    """
    is_labelled, rng = labels != unlabelled_value, np.random.default_rng(0)
    indices = np.flatnonzero(is_labelled)
    component_count, components = cv2.connectedComponents(is_labelled.view(np.uint8), connectivity=4)
    representatives = np.zeros(component_count, int)
    representatives[components.take(indices)] = indices
    values = labels.take(indices)
    groups = [(indices[values == value], _PIXELS_PER_CLASS) for value in np.flatnonzero(np.bincount(values))]
    groups.append((representatives[1:], _MAX_COMPONENTS_PER_FRAME))
    selected = [rng.choice(group, min(len(group), max_count), replace=False) for group, max_count in groups]
    return np.stack(np.unravel_index(np.unique(np.concatenate(selected)), labels.shape), 1)


def interpolate_features(features: np.ndarray, pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Interpolate a feature grid bilinearly.

    Args:
        features: Of shape (h, w, C), covering the frame.
        pixels: The (row, column) of N pixels.
        size: The frame's (height, width).

    Returns:
        The features at those pixels, shape (N, C).
    """
    last = np.array(features.shape[:2]) - 1
    positions = ((pixels + 0.5) * (last + 1) / size - 0.5).clip(0, last)
    lower, (row_fraction, column_fraction) = (
        positions.astype(int),
        (positions % 1).T[..., None].astype(np.float32),
    )
    (top, left), (bottom, right) = lower.T, np.minimum(lower + 1, last).T
    upper_row = features[top, left] * (1 - column_fraction) + features[top, right] * column_fraction
    lower_row = features[bottom, left] * (1 - column_fraction) + features[bottom, right] * column_fraction
    return upper_row * (1 - row_fraction) + lower_row * row_fraction
