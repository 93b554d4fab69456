"""Keep a `QueryStrategy` synchronized with a dataset. Answers reach it like any edit, through the saved masks."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from agriseg_tf.classes import ClassSet
from agriseg_tf.data.dataset import Frame
from agriseg_tf.data.layout import find_split_directories
from agriseg_tf.errors import UsageError
from agriseg_tf.io.input_tracker import format_truncated_list
from agriseg_tf.labeling.annotation_store import UNLABELED, AnnotationStore, get_labels_at_size
from agriseg_tf.labeling.answer_review import find_answers
from agriseg_tf.labeling.background_worker import BackgroundWorker, FrameJob, LabelReader, WorkerContext
from agriseg_tf.labeling.encoder_loader import EncoderLoader
from agriseg_tf.labeling.frame_records import FrameRecord
from agriseg_tf.labeling.previews import draw_prediction, resize_for_preview
from agriseg_tf.labeling.proposals import compute_color_features
from agriseg_tf.labeling.query_strategy import FrameFeatures, PixelQuery, QueryStrategy, order_by_bit_reversal
from agriseg_tf.teaching.linear_probe import PCA_FRAME_COUNT, sample_training_pixels
from agriseg_tf.teaching.starting_model import PriorReader

#: In a larger dataset, this many frames are used: all started ones, and evenly spaced others.
MAX_QUERY_FRAMES = 2000

_PREVIEW_COUNT = 4
# A fit costs much more than adding a cached frame, so it is repeated only when the frame count grows by this factor.
_REFIT_GROWTH = 1.2


class _MaskSummary(NamedTuple):
    """What a frame's mask contained at `revision`, read with `classes`. `answers` has rows of (y, x, label)."""

    revision: int
    classes: ClassSet
    example_counts: np.ndarray
    answers: list[tuple[int, int, int]]
    width: int


@dataclass
class _LearnerState:
    """Everything that is valid for one `context`."""

    context: WorkerContext
    # Features that were computed for the PCA, of frames that are not in `strategy` yet.
    sample_features: dict[FrameRecord, np.ndarray] = field(default_factory=dict)
    strategy: QueryStrategy | None = None
    read_prior: PriorReader | None = None
    # The image size and the label revision of each frame in `strategy`.
    sizes: dict[FrameRecord, tuple[int, int]] = field(default_factory=dict)
    revisions: dict[FrameRecord, int] = field(default_factory=dict)
    previews: dict[FrameRecord, tuple[np.ndarray, FrameFeatures]] = field(default_factory=dict)
    fitted_frame_count: int = 0
    has_new_labels: bool = False


class ActiveLearner(BackgroundWorker):
    """Encodes the training frames and refits the classifier in the background. No public method waits for that."""

    def __init__(self, store: AnnotationStore, read_labels: LabelReader, loader: EncoderLoader) -> None:
        self._frames = _order_frames(_list_training_frames(store))
        self._preview_frames = sorted(self._frames, key=lambda frame: frame.state == "done")[:_PREVIEW_COUNT]
        self._state = _LearnerState(WorkerContext(None, store.classes, None))
        self._summaries: dict[FrameRecord, _MaskSummary] = {}
        self._fit_count = 0
        super().__init__(store, read_labels, loader)

    def get_status(self) -> dict[str, Any]:
        """Return the JSON status for the question page. `exampleCounts` is None until every mask has been read."""
        self.wake_event.set()
        state, errors, classes = self._state, dict(self.errors), self.store.classes
        summaries = {
            frame: summary for frame, summary in dict(self._summaries).items() if summary.classes == classes
        }
        has_all_summaries = all(frame in summaries or frame in errors for frame in self._frames)
        example_counts = sum((summary.example_counts for summary in summaries.values()), np.zeros(256, int))
        encoded_count = len({*list(state.sizes), *list(state.sample_features), *errors})
        is_encoded = encoded_count == len(self._frames) and not state.sample_features
        has_no_candidates = is_encoded and (
            state.strategy is None or not state.strategy.remaining_candidate_count
        )
        model = self.store.starting_model
        return {
            "exampleCounts": example_counts[: len(classes)].tolist() if has_all_summaries else None,
            "priorClasses": np.flatnonzero(model.find_predicted_classes(classes)).tolist() if model else [],
            "encodedFrameCount": encoded_count,
            "frameCount": len(self._frames),
            "isExhausted": has_no_candidates or (has_all_summaries and not self.list_unfinished_frames()),
            "previewFrames": [frame.key for frame in self._preview_frames],
            "fitCount": self._fit_count,
            "notices": [
                self.loader.notice if self.loader.is_delayed else "",
                f"Skipped: {format_truncated_list(list(errors.values()), 1)}" if errors else "",
            ],
        }

    def list_unfinished_frames(self) -> list[str]:
        """Return the keys of the frames that have unlabeled pixels, with consecutive ones far apart."""
        return [frame.key for frame in self._frames if frame.state != "done"]

    def pop_query(self) -> PixelQuery | None:
        """Return the next query, or None if none is ready."""
        strategy = self._state.strategy
        query = strategy.pop_query() if strategy else None
        self.wake_event.set()
        return query

    def list_answers(self) -> dict[str, Any]:
        """Return the JSON for the review page.

        Returns:
            `answers`, which is None until every mask has been read; `isRanked`, which says whether they are sorted
            with the most disputed first; and `progressText`, which says what is pending.
        """
        self.wake_event.set()
        state, frames = self._state, self._list_valid_frames()
        if not all(map(self._has_summary, frames)):
            return {"answers": None, "isRanked": False, "progressText": "Reading the masks…"}
        summaries = {frame: self._summaries[frame] for frame in frames if self._summaries[frame].answers}
        is_current = state.context == self.context
        ready_count = sum(
            is_current and state.revisions.get(frame) == self.revisions[frame] for frame in summaries
        )
        is_ranked = ready_count == len(summaries)
        scores = state.strategy.score_examples() if state.strategy and is_ranked else {}
        scored_answers = []
        for frame, summary in summaries.items():
            for y, x, value in summary.answers:
                score, predicted = scores.get(PixelQuery(frame.key, y, x), (math.inf, None))
                location = {"frame": frame.key, "y": y, "x": x, "pixel": y * summary.width + x}
                scored_answers.append((score, location | {"value": value, "predicted": predicted}))
        return {
            "answers": [answer for _, answer in sorted(scored_answers, key=lambda pair: pair[0])],
            "isRanked": is_ranked,
            "progressText": ""
            if is_ranked
            else f"Not sorted yet: {ready_count} of {len(summaries)} frames encoded",
        }

    def render_preview(self, frame: FrameRecord) -> np.ndarray:
        """Return a small RGB image of `frame`, overlaid with the current prediction if there is one."""
        state = self._state
        if frame not in state.previews or state.strategy is None:
            return resize_for_preview(frame.read_image())
        image, grids = state.previews[frame]
        return draw_prediction(image, *state.strategy.compute_logits(grids), state.context.classes)

    def get_next_job(self) -> FrameJob | None:
        if self._state.context != (context := self.context):
            self._state = _LearnerState(context)
        state, frames = self._state, self._list_valid_frames()
        if unread_frame := next(itertools.filterfalse(self._has_summary, frames), None):
            return self._summarize_mask, unread_frame
        # Color features give poor queries, so they are used only if the encoder is delayed.
        if not frames or not (context.encoder or self.loader.is_delayed):
            return None
        if state.strategy is None:
            missing = [frame for frame in frames[:PCA_FRAME_COUNT] if frame not in state.sample_features]
            return (self._encode_sample_frame, missing[0]) if missing else (self._create_strategy, frames[0])
        edited = (frame for frame in frames if self.revisions[frame] != state.revisions.get(frame, 0))
        if urgent_frame := next(itertools.chain(edited, state.sample_features), None):
            return self._update_frame, urgent_frame
        new_frame = next((frame for frame in frames if frame not in state.sizes), None)
        has_grown = len(state.sizes) > state.fitted_frame_count * (_REFIT_GROWTH if new_frame else 1)
        if state.has_new_labels or has_grown or state.strategy.is_queue_low:
            return self._fit_classifier, frames[0]
        return (self._update_frame, new_frame) if new_frame else None

    def _list_valid_frames(self) -> list[FrameRecord]:
        return [frame for frame in self._frames if frame not in self.errors]

    def _has_summary(self, frame: FrameRecord) -> bool:
        summary = self._summaries.get(frame)
        return summary is not None and (summary.revision, summary.classes) == (
            self.revisions[frame],
            self.store.classes,
        )

    def _summarize_mask(self, frame: FrameRecord) -> None:
        revision, classes = self.revisions[frame], self.store.classes
        if (labels := self.read_labels(frame)) is None:
            self._summaries[frame] = _MaskSummary(revision, classes, np.zeros(256, int), [], 0)
            return
        example_counts = np.bincount(
            labels[tuple(sample_training_pixels(labels, UNLABELED).T)], minlength=256
        )
        answers = [(y, x, int(labels[y, x])) for y, x in find_answers(labels).tolist()]
        self._summaries[frame] = _MaskSummary(revision, classes, example_counts, answers, labels.shape[1])

    def _compute_features(self, image: np.ndarray) -> np.ndarray:
        encoder = self._state.context.encoder
        return encoder.compute_features(image) if encoder else compute_color_features(image)

    def _compute_grids(self, image: np.ndarray, features: np.ndarray | None = None) -> FrameFeatures:
        features = self._compute_features(image) if features is None else features
        if (read_prior := self._state.read_prior) is None:
            return FrameFeatures(features)
        return FrameFeatures(
            features, read_prior(Frame.from_image_reader("", lambda: image), features.shape[:2])
        )

    def _encode_sample_frame(self, frame: FrameRecord) -> None:
        self._state.sample_features[frame] = self._compute_features(frame.read_image())

    def _create_strategy(self, _: FrameRecord) -> None:
        state, prior_classes = self._state, []
        if model := state.context.starting_model:
            state.read_prior = PriorReader(model, state.context.classes)
            prior_classes = state.read_prior.predicted_classes
        state.strategy = QueryStrategy(
            state.sample_features.values(), len(self._frames), prior_classes=prior_classes
        )

    def _update_frame(self, frame: FrameRecord) -> None:
        """Add `frame` to the strategy, or pass on its new labels."""
        state, revision = self._state, self.revisions[frame]
        assert state.strategy is not None
        state.has_new_labels |= revision != state.revisions.get(frame, 0)
        features, labels = state.sample_features.pop(frame, None), self.read_labels(frame)
        if size := state.sizes.get(frame):
            labels = get_labels_at_size(size, frame, labels)
            state.strategy.update_labels(frame.key, labels, lambda: self._compute_grids(frame.read_image()))
        else:
            image = frame.read_image()
            size, grids = (image.shape[0], image.shape[1]), self._compute_grids(image, features)
            state.strategy.add_frame(frame.key, grids, get_labels_at_size(size, frame, labels))
            state.sizes[frame] = size
            if frame in self._preview_frames:
                state.previews[frame] = resize_for_preview(image), grids
        state.revisions[frame] = revision

    def _fit_classifier(self, _: FrameRecord) -> None:
        state = self._state
        assert state.strategy is not None
        state.has_new_labels, state.fitted_frame_count = False, len(state.sizes)
        state.strategy.fit_classifier()
        self._fit_count += 1


def require_unfinished_frames(store: AnnotationStore) -> None:
    """Raise `UsageError` if `store` has no training frame with unlabeled pixels to ask about."""
    if all(frame.state == "done" for frame in _list_training_frames(store)):
        raise UsageError(
            f"{store.root} has no unfinished training frame to ask about. Add images, or omit `ask` to paint."
        )


def _list_training_frames(store: AnnotationStore) -> list[FrameRecord]:
    """Exclude `val` and `test`, where pixels that were selected for being hard would bias the scores."""
    held_out = [
        directory for split, directory in find_split_directories(store.root).items() if split != "train"
    ]
    return [frame for frame in store.frames.values() if frame.mask_path.parent.parent not in held_out]


def _order_frames(frames: list[FrameRecord]) -> list[FrameRecord]:
    """Select and order frames so that every prefix spans the dataset and has both labeled and unlabeled ones."""
    selected = sorted(order_by_bit_reversal(frames), key=lambda frame: frame.state != "started")[
        :MAX_QUERY_FRAMES
    ]
    unlabeled = [frame for frame in selected if frame.state == "unlabeled"]
    labeled = [frame for frame in selected if frame.state != "unlabeled"]
    return [frame for pair in itertools.zip_longest(unlabeled, labeled) for frame in pair if frame]
