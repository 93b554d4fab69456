"""Propose labels for the regions of a frame that the user has not labeled.

Each class score is a Gaussian process over region descriptors. Its mean comes from a model's prediction and from other
labeled frames, and it is conditioned on the labeled regions of this frame. α-expansion on the region graph then turns
the scores into labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import linalg

from agriseg_tf import ops
from agriseg_tf.classes import VOID
from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.labeling.regions import RegionGraph, resize_label_map, resize_rgb_image

# Tuned with the simulated user of benchmarks/labeling_users.py, on training frames.
_LAST_BLOCK_CHANNELS = 384
_FEATURE_WEIGHT = 1.2
# The kernel's length scales for L, a, b, y and x, with and without encoder features.
_SCALES_WITH_FEATURES = np.array([50, 20, 20, 1, np.inf], np.float32)
_SCALES_WITHOUT_FEATURES = np.array([40, 15, 15, 0.5, 0.8], np.float32)
_SAME_FRAME_NOISE = 0.3
_OTHER_FRAME_NOISE = 0.1
_SMOOTHNESS = 0.15
_CONTRAST_SCALE = 20.0
# These bound the time that a proposal takes.
_MAX_SAME_FRAME_EXAMPLES = 600
_MAX_OTHER_FRAME_EXAMPLES = 96


@dataclass(frozen=True)
class PriorPrediction:
    """A model's prediction for a frame, in the dataset's classes.

    Attributes:
        labels: (H, W), with UNLABELED where the model predicts a class that the dataset lacks.
        scores: (h, w, L) probabilities. They sum to less than 1 by the probability of such classes.
    """

    labels: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True, eq=False)
class RegionExamples:
    """Training examples from a labeled frame: region descriptors, and the labels minus the model's scores."""

    descriptors: np.ndarray
    residuals: np.ndarray


class LabelProposer:
    """Proposes labels for one frame. Its score channels are the classes, then void, then "no proposal".

    Args:
        image: The RGB frame.
        graph: Its region graph.
        class_count: The number of classes, without void.
        features: An encoder's (h, w, C) grid. Without it, regions are described by color and position only.
        prediction: The initial proposals.
    """

    def __init__(
        self,
        image: np.ndarray,
        graph: RegionGraph,
        class_count: int,
        features: np.ndarray | None = None,
        prediction: PriorPrediction | None = None,
    ) -> None:
        self.graph, self.prediction, self._channel_count = graph, prediction, class_count + 2
        self._label_by_channel = np.array([*range(class_count), VOID, UNLABELED], np.uint8)
        appearance = graph.compute_means(_compute_colors_and_positions(image))
        descriptors = [appearance / (_SCALES_WITHOUT_FEATURES if features is None else _SCALES_WITH_FEATURES)]
        if features is not None:
            pooled = graph.compute_means(features[..., -_LAST_BLOCK_CHANNELS:])
            descriptors.append(
                pooled * (_FEATURE_WEIGHT / np.linalg.norm(pooled, axis=1, keepdims=True).clip(1e-6))
            )
        self._descriptors = np.concatenate(descriptors, 1)
        contrast = np.linalg.norm(
            appearance[graph.edges[:, 0], :3] - appearance[graph.edges[:, 1], :3], axis=1
        )
        self._edge_weights = _SMOOTHNESS * graph.border_lengths * np.exp(-contrast / _CONTRAST_SCALE)

        self._model_scores = np.zeros((graph.node_count, self._channel_count), np.float32)
        if prediction:
            self._model_scores[:, :-2] = graph.compute_means(prediction.scores)
            # Without this channel, any small score would win where the model predicts an unmatched class.
            self._model_scores[:, -1] = (1 - self._model_scores.sum(1)).clip(0)
            self._model_channels = self._solve_channels(self._model_scores)
        self._prior_scores = self._model_scores

    def extract_examples(self, labels: np.ndarray) -> RegionExamples:
        """Return training examples for other frames, given this frame's `labels`."""
        nodes, targets, _ = self._select_labeled_nodes(labels, _MAX_OTHER_FRAME_EXAMPLES, min_coverage=0.5)
        return RegionExamples(self._descriptors[nodes], targets - self._model_scores[nodes])

    def fit_prior(self, examples: Sequence[RegionExamples]) -> None:
        """Condition the scores on `examples` from other frames, replacing those of any earlier call."""
        scores = self._model_scores
        if examples := [batch for batch in examples if len(batch.descriptors)]:
            descriptors = np.concatenate([batch.descriptors for batch in examples])
            residuals = np.concatenate([batch.residuals for batch in examples])
            weights = _solve_kernel_system(
                compute_rbf_kernel(descriptors, descriptors), _OTHER_FRAME_NOISE, residuals
            )
            scores = scores + compute_rbf_kernel(self._descriptors, descriptors) @ weights
        self._prior_scores = scores

    def propose_labels(self, labels: np.ndarray) -> np.ndarray:
        """Propose a label for every pixel.

        Args:
            labels: The user's (H, W) labels so far.

        Returns:
            (H, W) class indices or VOID, with UNLABELED where there is no evidence for any of them.
        """
        scores = self._prior_scores
        nodes, targets, coverage = self._select_labeled_nodes(
            labels, _MAX_SAME_FRAME_EXAMPLES, min_coverage=0.1
        )
        if len(nodes):
            kernel = compute_rbf_kernel(self._descriptors, self._descriptors[nodes])
            # A node that a stroke barely covers gets more noise, because it may belong to an adjacent object.
            noise = _SAME_FRAME_NOISE / coverage**2
            scores = scores + kernel @ _solve_kernel_system(kernel[nodes], noise, targets - scores[nodes])
        if not scores.any():
            return np.full(labels.shape, UNLABELED, np.uint8)
        channels = self._solve_channels(scores)
        proposal = self._label_by_channel[channels].take(self.graph.nodes)
        if self.prediction:
            # The model's outlines are finer than the regions, so they are kept in every node that it still decides.
            model_labels = resize_label_map(self.prediction.labels, labels.shape)
            np.copyto(proposal, model_labels, where=(channels == self._model_channels).take(self.graph.nodes))
        return proposal

    def _select_labeled_nodes(
        self, labels: np.ndarray, max_count: int, min_coverage: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return node indices, their label distributions and their labeled fractions. Rare classes have priority."""
        channel_by_label = np.arange(256, dtype=np.uint8)
        channel_by_label[[VOID, UNLABELED]] = self._channel_count - 2, VOID
        channels = np.asarray(cv2.LUT(labels, channel_by_label), np.uint8)
        fractions = self.graph.compute_label_fractions(channels, self._channel_count)
        # An isolated pixel is an answer to a query, and labels its entire node.
        is_labeled = (labels != UNLABELED).view(np.uint8)
        answers = np.flatnonzero(is_labeled & (cv2.boxFilter(is_labeled, -1, (3, 3), normalize=False) == 1))
        fractions[self.graph.nodes.take(answers), channels.take(answers)] = 1
        coverage = fractions.sum(1)
        nodes = np.flatnonzero(coverage >= min_coverage)
        if len(nodes) > max_count:
            # The random order is fixed, so that one more click replaces few examples and proposals stay stable.
            nodes = nodes[np.argsort(np.random.default_rng(0).random(self.graph.node_count)[nodes])]
            one_hot = fractions[nodes].argmax(1)[:, None] == np.arange(self._channel_count)
            rank_in_class = one_hot.cumsum(0)[one_hot]
            nodes = nodes[np.argsort(rank_in_class, kind="stable")[:max_count]]
        return nodes, fractions[nodes] / coverage[nodes, None], coverage[nodes].clip(max=1)

    def _solve_channels(self, scores: np.ndarray) -> np.ndarray:
        """Return each node's channel under a Potts model. Channels whose scores are all zero are excluded."""
        active_channels = np.flatnonzero(scores.any(0))
        if len(active_channels) < 2 or not len(self.graph.edges):
            return np.where(scores.any(0), scores, -np.inf).argmax(1).astype(np.uint8)
        potts = 1 - np.eye(len(active_channels), dtype=np.float32)
        solution = ops.alpha_expansion(
            -scores[None][..., active_channels],
            potts[None],
            self._edge_weights[None, :, None],
            edges=self.graph.edges[None],
        )
        return active_channels[solution.numpy()[0]].astype(np.uint8)


def compute_color_features(image: np.ndarray) -> np.ndarray:
    """Return a fallback for encoder features: random Fourier features of the RBF kernel on color and row."""
    grid = cv2.resize(_compute_colors_and_positions(image)[..., :4], (48, 36), interpolation=cv2.INTER_AREA)
    frequencies = np.random.default_rng(0).normal(0, 2**0.5, (4, 48)).astype(np.float32)
    phases = grid / _SCALES_WITHOUT_FEATURES[:4] @ frequencies
    return np.concatenate([np.cos(phases), np.sin(phases)], 2)


def compute_rbf_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return exp(-squared distance) between each row of `first` and each row of `second`."""
    exponents = first @ (2 * second.T)
    exponents -= np.square(first).sum(1)[:, None]
    exponents -= np.square(second).sum(1)
    # A lower exponent would give denormal numbers, which make later products a hundred times slower.
    return np.exp(exponents.clip(-20, 0, out=exponents), out=exponents)


def _compute_colors_and_positions(image: np.ndarray) -> np.ndarray:
    """Return a downscaled grid of CIELAB colors and of (y, x) as fractions of the frame size."""
    size = min(image.shape[0], 270), min(image.shape[1], 480)
    colors = cv2.cvtColor(resize_rgb_image(image, size).astype(np.float32) / 255, cv2.COLOR_RGB2Lab)
    positions = np.indices(size, np.float32).transpose(1, 2, 0) / np.array(size, np.float32)
    return np.concatenate([colors, positions], 2)


def _solve_kernel_system(kernel: np.ndarray, noise: np.ndarray | float, targets: np.ndarray) -> np.ndarray:
    kernel[np.diag_indices_from(kernel)] += noise
    return linalg.cho_solve(linalg.cho_factor(kernel, overwrite_a=True, check_finite=False), targets)
