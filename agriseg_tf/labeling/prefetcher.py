"""Prepare frames for proposals in the background, starting with the frame on screen."""

import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np

from agriseg_tf.labeling.annotation_store import UNLABELED, AnnotationStore
from agriseg_tf.labeling.background_worker import BackgroundWorker, FrameJob, LabelReader, WorkerContext
from agriseg_tf.labeling.encoder_loader import EncoderLoader
from agriseg_tf.labeling.frame_records import FileSignature, FrameRecord, get_file_signature
from agriseg_tf.labeling.model_prior import ModelPrior
from agriseg_tf.labeling.proposals import LabelProposer, RegionExamples
from agriseg_tf.labeling.regions import RegionGraph

# Proposals learn from this many labeled frames: the nearest in frame order, which in a video are the most similar.
_NEIGHBOR_COUNT = 16
_LOOKAHEAD_COUNT = 2
_CACHED_FRAME_COUNT = 6


@dataclass
class _PreparedFrame:
    proposer: LabelProposer
    context: WorkerContext
    image_signature: FileSignature
    version: int
    examples: tuple[RegionExamples, ...] = ()


class ProposalPrefetcher(BackgroundWorker):
    """Keeps a `LabelProposer` ready for the current frame and the next ones.

    Args:
        store, read_labels, loader: See `BackgroundWorker`.
        prior: The model whose predictions are the initial proposals. By default, the dataset's starting model.
    """

    def __init__(
        self,
        store: AnnotationStore,
        read_labels: LabelReader,
        loader: EncoderLoader,
        prior: ModelPrior | None,
    ) -> None:
        self._prior, self._frames = prior, list(store.frames.values())
        self._prepared: dict[FrameRecord, _PreparedFrame] = {}
        # Each frame's examples, with the context and revision that they were extracted for.
        self._examples: dict[FrameRecord, tuple[tuple[WorkerContext, int], RegionExamples]] = {}
        self._current_frame: FrameRecord | None = None
        self._versions = itertools.count(1)
        super().__init__(store, read_labels, loader)

    def propose_labels(self, frame: FrameRecord, labels: np.ndarray) -> np.ndarray:
        """Make `frame` the current frame, and return its proposals without waiting for it to be prepared.

        Args:
            frame: The frame on screen.
            labels: Its current labels.

        Returns:
            A label for each pixel, or all UNLABELED if the frame is not prepared yet or is finished.
        """
        self._current_frame = frame
        self.wake_event.set()
        prepared = self._get_usable(frame)
        if prepared is None or UNLABELED not in labels:
            return np.full(labels.shape, UNLABELED, np.uint8)
        return prepared.proposer.propose_labels(labels)

    def get_proposal_version(self, frame: FrameRecord) -> int:
        """Return a number that changes whenever the same labels of `frame` would get other proposals."""
        prepared = self._get_usable(frame)
        return prepared.version if prepared else 0

    def get_notice(self, frame: FrameRecord) -> str:
        """Return why the proposals of `frame` are missing or degraded, or "" if they are not."""
        if error := self.errors.get(frame):
            return f"This frame gets no proposals: {error}"
        is_pending = frame.state != "done" and not self._is_prepared(frame)
        return self.loader.notice or ("Preparing proposals…" if is_pending else "")

    def get_next_job(self) -> FrameJob | None:
        if (current := self._current_frame) is None:
            return None
        current_index = self._frames.index(current)
        neighbors = self._find_labeled_neighbors(current_index)
        examples = tuple(self._examples[frame][1] for frame in neighbors if self._has_examples(frame))
        unextracted = [frame for frame in neighbors if not self._has_examples(frame)]

        # A finished frame needs no proposals, so browsing a finished dataset runs no job.
        upcoming = self._frames[current_index : current_index + 1 + _LOOKAHEAD_COUNT]
        unfinished = [frame for frame in upcoming if frame.state != "done"]
        prepare_jobs = [(self._prepare_frame, frame) for frame in unfinished if not self._is_prepared(frame)]
        jobs: list[FrameJob] = [job for job in prepare_jobs if job[1] is current]
        if current in unfinished:
            extract_jobs = [(self._extract_examples, frame) for frame in unextracted]
            jobs += [job for job in extract_jobs if self._is_prepared(job[1])]
            # Fit once to the available examples and once to all, so that proposals do not change every second.
            prepared = self._prepared.get(current)
            if prepared and prepared.examples != examples and not (prepared.examples and unextracted):
                jobs.append((partial(self._fit_examples, examples), current))
            jobs += prepare_jobs[:1] + extract_jobs + prepare_jobs[1:]
        return next((job for job in jobs if job[1] not in self.errors), None)

    def _find_labeled_neighbors(self, center_index: int) -> list[FrameRecord]:
        indices = [
            index
            for index, frame in enumerate(self._frames)
            if frame.state != "unlabeled" and index != center_index
        ]
        indices.sort(key=lambda index: abs(index - center_index))
        return [
            self._frames[index]
            for index in indices[:_NEIGHBOR_COUNT]
            if self._frames[index] not in self.errors
        ]

    def _get_usable(self, frame: FrameRecord) -> _PreparedFrame | None:
        """Return the frame as prepared for its current image and classes, even if that was without the encoder."""
        prepared = self._prepared.get(frame)
        if prepared is None or prepared.context.classes != self.store.classes:
            return None
        return prepared if prepared.image_signature == get_file_signature(frame.source_path) else None

    def _is_prepared(self, frame: FrameRecord) -> bool:
        return (prepared := self._get_usable(frame)) is not None and prepared.context == self.context

    def _has_examples(self, frame: FrameRecord) -> bool:
        return frame in self._examples and self._examples[frame][0] == (self.context, self.revisions[frame])

    def _create_prepared_frame(self, frame: FrameRecord) -> _PreparedFrame:
        context, previous = self.context, self._get_usable(frame)
        image_signature, image = get_file_signature(frame.source_path), frame.read_image()
        graph = previous.proposer.graph if previous else RegionGraph.from_image(image)
        prediction = None
        if self._prior and previous:
            prediction = previous.proposer.prediction
        elif prior := self._prior or ModelPrior.from_starting_model(context.starting_model):
            model_input = frame.read_bands(prior.model.bands) if prior.model.bands else image
            prediction = prior.predict_prior(frame.source_path, model_input, context.classes)
        features = context.encoder.compute_features(image) if context.encoder else None
        proposer = LabelProposer(image, graph, len(context.classes), features, prediction)
        return _PreparedFrame(proposer, context, image_signature, next(self._versions))

    def _prepare_frame(self, frame: FrameRecord) -> None:
        prepared = self._create_prepared_frame(frame)
        # Evicts the oldest entries, but never the current frame.
        others = [item for item in self._prepared.items() if item[0] is not frame]
        others.sort(key=lambda item: item[0] is self._current_frame)
        self._prepared = dict([*others[1 - _CACHED_FRAME_COUNT :], (frame, prepared)])

    def _extract_examples(self, frame: FrameRecord) -> None:
        revision = self.revisions[frame]
        if (labels := self.read_labels(frame)) is not None:
            prepared = (
                self._prepared[frame] if self._is_prepared(frame) else self._create_prepared_frame(frame)
            )
            self._examples[frame] = (prepared.context, revision), prepared.proposer.extract_examples(labels)

    def _fit_examples(self, examples: tuple[RegionExamples, ...], frame: FrameRecord) -> None:
        prepared = self._prepared[frame]
        prepared.proposer.fit_prior(examples)
        prepared.examples, prepared.version = examples, next(self._versions)
