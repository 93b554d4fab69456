"""Choose the pixels whose labels are most informative. There is no I/O here, so a script can simulate the user.

A `LinearProbe` on the encoder's features approximates the model. The classes take turns, and each gets a query from
the less confident half of the pixels predicted as that class. A rare class therefore gets as many as a common one.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.labeling.answer_review import compute_label_agreement
from agriseg_tf.teaching.linear_probe import LinearProbe, interpolate_features, sample_training_pixels

# These bound the memory, and the time of a fit after an answer.
_MAX_CANDIDATES = 60_000
_MAX_EXAMPLES_PER_CLASS = 600
_FIT_STEPS = 30
_QUEUE_LENGTH = 64


class PixelQuery(NamedTuple):
    frame: Hashable
    y: int
    x: int


class FrameFeatures(NamedTuple):
    """Grids that span a frame: the encoder's (h, w, C) features, and optionally a model's (h', w', L) scores."""

    features: np.ndarray
    prior: np.ndarray | None = None


class _PixelDescriptors(NamedTuple):
    """Parallel arrays with a row for each pixel. Without a model, `prior` has no columns."""

    embedding: np.ndarray
    context_embedding: np.ndarray
    prior: np.ndarray

    def select_rows(self, rows: np.ndarray | slice | int) -> _PixelDescriptors:
        return _PixelDescriptors(*(array[rows] for array in self))


@dataclass
class _FrameCandidates:
    size: tuple[int, int]
    pixels: np.ndarray
    rows: slice
    # The descriptors and label of each training pixel. It is replaced and never mutated, for other threads.
    examples: dict[tuple[int, int], tuple[_PixelDescriptors, int]] = field(default_factory=dict)


class QueryStrategy:
    """Fits a classifier to the labeled pixels, and selects the next pixels to ask about.

    Args:
        sample_features: The (h, w, C) features of a few frames from across the dataset.
        frame_count: The maximum number of frames that will be added.
        seed: The seed for the choice of candidates and queries.
        prior_classes: For each class, whether the `prior` of the frames predicts it. Empty without a prior.

    Example:
        strategy = QueryStrategy(features[::10], len(features))
        for frame, grid in enumerate(features):
            strategy.add_frame(frame, FrameFeatures(grid), labels[frame])
        strategy.fit_classifier()
        frame, y, x = strategy.pop_query()
        labels[frame][y, x] = answer
        strategy.update_labels(frame, labels[frame], lambda: FrameFeatures(features[frame]))
    """

    def __init__(
        self,
        sample_features: Iterable[np.ndarray],
        frame_count: int,
        seed: int | None = None,
        prior_classes: Sequence[bool] = (),
    ) -> None:
        self._rng = np.random.default_rng(seed)
        self._probe = LinearProbe(sample_features, prior_classes)
        self._candidates_per_frame = max(1, _MAX_CANDIDATES // frame_count)
        capacity = self._candidates_per_frame * frame_count
        self._descriptors = _PixelDescriptors(
            np.empty((capacity, self._probe.embedding_size), np.float32),
            np.empty((capacity, self._probe.embedding_size), np.float16),
            np.empty((capacity, len(prior_classes)), np.float32),
        )
        self._is_unlabeled, self._was_asked = np.zeros(capacity, bool), np.zeros(capacity, bool)
        self._frames: dict[Hashable, _FrameCandidates] = {}
        self._candidates: list[PixelQuery] = []
        self._queued_rows: list[int] = []
        self._query_count = 0

    @property
    def is_queue_low(self) -> bool:
        """Whether `fit_classifier` should be called to refill the queue, even without a new label."""
        queued_count = len(self._queued_rows)
        return queued_count < _QUEUE_LENGTH // 4 and self.remaining_candidate_count > queued_count

    @property
    def remaining_candidate_count(self) -> int:
        return int(np.count_nonzero(self._is_unlabeled & ~self._was_asked))

    def add_frame(self, frame: Hashable, grids: FrameFeatures, labels: np.ndarray) -> None:
        """Choose the candidate pixels of a frame, and take its labels.

        Args:
            frame: Its identifier.
            grids: Its features.
            labels: Its (H, W) labels. Only UNLABELED pixels are asked about.
        """
        size, grid_size = (labels.shape[0], labels.shape[1]), grids.features.shape[:2]
        flat_cells = self._rng.permutation(grid_size[0] * grid_size[1])[: self._candidates_per_frame]
        cells = np.stack(np.unravel_index(flat_cells, grid_size), 1)
        pixels = np.unique(((cells + 0.5) * size / grid_size).astype(int), axis=0)
        rows = slice(len(self._candidates), len(self._candidates) + len(pixels))
        for array, values in zip(self._descriptors, self._describe_pixels(grids, pixels, size), strict=True):
            array[rows] = values
        self._candidates += [PixelQuery(frame, y, x) for y, x in pixels.tolist()]
        self._frames[frame] = _FrameCandidates(size, pixels, rows)
        self.update_labels(frame, labels, lambda: grids)

    def update_labels(
        self, frame: Hashable, labels: np.ndarray, read_grids: Callable[[], FrameFeatures]
    ) -> None:
        """Replace the labels of a frame that was added.

        Args:
            frame: Its identifier.
            labels: Its (H, W) labels.
            read_grids: Returns its features. It is called only if a new training pixel is not a candidate.
        """
        candidates = self._frames[frame]
        self._is_unlabeled[candidates.rows] = labels[tuple(candidates.pixels.T)] == UNLABELED
        row_by_pixel = dict(
            zip(map(tuple, candidates.pixels.tolist()), itertools.count(candidates.rows.start))
        )
        pixels = list(map(tuple, sample_training_pixels(labels, UNLABELED).tolist()))
        known = {
            pixel: self._descriptors.select_rows(row_by_pixel[pixel])
            for pixel in pixels
            if pixel in row_by_pixel
        }
        known |= {pixel: descriptors for pixel, (descriptors, _) in candidates.examples.items()}
        if new_pixels := [pixel for pixel in pixels if pixel not in known]:
            new_descriptors = self._describe_pixels(read_grids(), np.array(new_pixels), candidates.size)
            known |= {pixel: new_descriptors.select_rows(row) for row, pixel in enumerate(new_pixels)}
        candidates.examples = {pixel: (known[pixel], int(labels[pixel])) for pixel in pixels}

    def fit_classifier(self) -> None:
        """Fit the classifier to the current labels, and refill the queue of queries."""
        if examples := self._collect_examples():
            _, descriptors, labels = examples
            rows = np.concatenate(
                [self._limit_rows(np.flatnonzero(labels == label)) for label in np.unique(labels)]
            )
            self._probe.fit(
                descriptors.embedding[rows], labels[rows], _FIT_STEPS, prior=descriptors.prior[rows]
            )
        self._queued_rows = self._select_query_rows()

    def pop_query(self) -> PixelQuery | None:
        """Return the next queued query, or None if `fit_classifier` must be called first. No pixel is asked twice."""
        while self._queued_rows:
            row = self._queued_rows.pop(0)
            if self._is_unlabeled[row] and not self._was_asked[row]:
                self._was_asked[row] = True
                self._query_count += 1
                return self._candidates[row]
        return None

    def compute_logits(self, grids: FrameFeatures) -> tuple[np.ndarray, np.ndarray]:
        """Return the K labels that the classifier knows, and their (h, w, K) logits on the feature grid."""
        return self._probe.compute_logits(self._probe.embed_features(grids.features), grids.prior)

    def score_examples(self) -> dict[PixelQuery, tuple[float, int]]:
        """Return the agreement score and predicted label of each training pixel (see `compute_label_agreement`)."""
        if not (examples := self._collect_examples()):
            return {}
        pixels, descriptors, labels = examples
        scores, predictions = compute_label_agreement(
            descriptors.embedding, descriptors.context_embedding, labels
        )
        return dict(zip(pixels, zip(scores.tolist(), predictions.tolist(), strict=True), strict=True))

    def _describe_pixels(
        self, grids: FrameFeatures, pixels: np.ndarray, size: tuple[int, int]
    ) -> _PixelDescriptors:
        features, grid_size = grids.features, np.array(grids.features.shape[:2])
        cells = ((pixels + 0.5) * grid_size / size).astype(int)
        context = np.zeros((len(pixels), features.shape[2]), np.float32)
        for offset in itertools.product((-1, 0, 1), repeat=2):
            context += features[tuple((cells + offset).clip(0, grid_size - 1).T)]
        return _PixelDescriptors(
            self._probe.embed_features(interpolate_features(features, pixels, size)),
            self._probe.embed_features(context / 9),
            np.empty((len(pixels), 0))
            if grids.prior is None
            else interpolate_features(grids.prior, pixels, size),
        )

    def _collect_examples(self) -> tuple[list[PixelQuery], _PixelDescriptors, np.ndarray] | None:
        examples = [
            (PixelQuery(frame, *pixel), descriptors, label)
            for frame, candidates in list(self._frames.items())
            for pixel, (descriptors, label) in candidates.examples.items()
        ]
        if not examples:
            return None
        pixels, rows, labels = zip(*examples, strict=True)
        arrays = (np.array(column, np.float32) for column in zip(*rows, strict=True))
        return list(pixels), _PixelDescriptors(*arrays), np.array(labels)

    def _limit_rows(self, rows: np.ndarray) -> np.ndarray:
        if len(rows) <= _MAX_EXAMPLES_PER_CLASS:
            return rows
        return self._rng.choice(rows, _MAX_EXAMPLES_PER_CLASS, replace=False)

    def _select_query_rows(self) -> list[int]:
        candidate_count = len(self._candidates)
        descriptors = self._descriptors.select_rows(slice(candidate_count))
        known_labels, logits = self._probe.compute_logits(descriptors.embedding, descriptors.prior)
        rows = np.flatnonzero((self._is_unlabeled & ~self._was_asked)[:candidate_count])
        if len(known_labels) < 2 or not len(rows):
            return self._rng.permutation(rows)[:_QUEUE_LENGTH].tolist()
        logits = logits[rows]
        top_two = np.partition(logits, -2, axis=1)[:, -2:]
        margins, predictions = top_two[:, 1] - top_two[:, 0], logits.argmax(1)
        queues = []
        for channel in np.roll(np.arange(len(known_labels)), -self._query_count):
            if len(members := np.flatnonzero(predictions == channel)):
                # The very smallest margins are less useful: they cluster, and many are patches of mixed classes.
                uncertain = members[margins[members] <= np.median(margins[members])]
                queues.append(rows[self._rng.permutation(uncertain)[:_QUEUE_LENGTH]].tolist())
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*queues))
        return [row for row in interleaved if row is not None][:_QUEUE_LENGTH]


def order_by_bit_reversal[T](items: Sequence[T]) -> list[T]:
    """Sort `items` by their bit-reversed index, so that every prefix is evenly spaced in the original order."""
    return [items[index] for index in sorted(range(len(items)), key=lambda index: f"{index:032b}"[::-1])]
