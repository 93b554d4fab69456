"""A thread that prepares frames in advance, so that painting, answering and saving never wait for a network."""

import abc
import logging
import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from agriseg_tf.classes import ClassSet
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.labeling.annotation_store import AnnotationStore
from agriseg_tf.labeling.encoder_loader import EncoderLoader, FeatureEncoder
from agriseg_tf.labeling.frame_records import FrameRecord
from agriseg_tf.teaching.starting_model import StartingModel

logger = logging.getLogger(__name__)

#: A function, and the frame to call it with.
type FrameJob = tuple[Callable[[FrameRecord], object], FrameRecord]
#: Returns a frame's saved labels, or None if it has no mask. It must be thread-safe.
type LabelReader = Callable[[FrameRecord], np.ndarray | None]


class WorkerContext(NamedTuple):
    """The inputs that all of a worker's results depend on.

    Attributes:
        starting_model: None while `encoder` is, because a bundled model may need the same download.
    """

    encoder: FeatureEncoder | None
    classes: ClassSet
    starting_model: StartingModel | None


class BackgroundWorker(abc.ABC):
    """Runs the jobs of `get_next_job` in a thread, and sleeps until `wake_event` is set when there is none.

    The thread starts in `__init__`, so a subclass must set its own attributes before calling it.

    Attributes:
        errors: The error message for each frame whose job raised.
        revisions: How often each frame's labels or image have changed.
    """

    def __init__(self, store: AnnotationStore, read_labels: LabelReader, loader: EncoderLoader) -> None:
        self.store, self.read_labels, self.loader = store, read_labels, loader
        self.errors: dict[FrameRecord, str] = {}
        self.revisions: Counter[FrameRecord] = Counter()
        self.wake_event, self._is_closed = threading.Event(), False
        loader.listeners.append(self.wake_event)
        self._thread = threading.Thread(target=self._run_jobs, daemon=True)
        self._thread.start()

    @property
    def context(self) -> WorkerContext:
        encoder = self.loader.encoder
        return WorkerContext(encoder, self.store.classes, self.store.starting_model if encoder else None)

    @abc.abstractmethod
    def get_next_job(self) -> FrameJob | None:
        """Return the most urgent job, or None if there is nothing to do."""

    def mark_changed(self, frame: FrameRecord) -> None:
        """Invalidate the results for `frame`, whose labels or image have changed."""
        self.revisions[frame] += 1
        self.errors.pop(frame, None)
        self.wake_event.set()

    def close(self) -> None:
        self._is_closed = True
        self.wake_event.set()
        self._thread.join()

    def _run_jobs(self) -> None:
        while not self._is_closed:
            self.wake_event.clear()
            if not (job := self.get_next_job()):
                self.wake_event.wait()
                continue
            function, frame = job
            try:
                function(frame)
            except Exception as error:  # An error in one frame must not stop the work on the others.
                self.errors[frame] = str(error)
                if not isinstance(error, DataError | UsageError | OSError):
                    logger.exception("Preparing %s failed.", frame.name)
