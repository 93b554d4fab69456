"""A dataset's starting model: the bundled model whose labels the user's answers correct.

The labelling pages record it in `.labelling/starting_model.json`. They and `filled_in` use its scores as the prior
of a `LinearProbe`.
"""

import functools
import threading
from pathlib import Path

import msgspec
import numpy as np
import tensorflow as tf

from agriseg_tf import models
from agriseg_tf.classes import ClassSet
from agriseg_tf.data import Frame
from agriseg_tf.data.unlabelled_index import LABELLING_DIRECTORY
from agriseg_tf.errors import DataError
from agriseg_tf.io.json_files import read_json_record, write_json
from agriseg_tf.mapping import ClassMapping, join
from agriseg_tf.models.loading import BUNDLED_DIRECTORY, find_model_file, read_model_classes
from agriseg_tf.teaching.teacher_scorer import TeacherScorer

_RECORD_PATH = Path(LABELLING_DIRECTORY, "starting_model.json")
_FORMAT_VERSION = 1
_loading_lock = threading.Lock()


class StartingModel(msgspec.Struct, frozen=True):
    """A bundled model, and its relation to a dataset's classes.

    Attributes:
        name: The name of the bundled model.
        mapping: The dataset class of each model class that does not match by name.
    """

    name: str
    mapping: dict[str, str]

    def load_model(self) -> models.SegmentationModel:
        """Return the model, which is loaded once for each process. Raises `DataError` if its download fails."""
        with _loading_lock:
            return _load_bundled_model(self.name)

    def match_classes(self, classes: ClassSet) -> ClassMapping:
        """Map the model's classes to the dataset's `classes`."""
        return join(list_bundled_classes()[self.name].names, classes.names, self.mapping)

    def find_predicted_classes(self, classes: ClassSet) -> list[bool]:
        """Return, for each of the dataset's `classes`, whether any of the model's classes maps to it."""
        return self.match_classes(classes).matrix.any(0).tolist()


class PriorReader:
    """Reads the scores of `starting_model` for a dataset's `classes`, through the cache of teacher scores.

    Attributes:
        key: A digest of the model and the class mapping, for use in a cache key.
        predicted_classes: See `StartingModel.find_predicted_classes`.
    """

    def __init__(self, starting_model: StartingModel, classes: ClassSet) -> None:
        self._scorer = TeacherScorer(starting_model.load_model(), starting_model.match_classes(classes))
        self.key = self._scorer.cache_key
        self.predicted_classes = starting_model.find_predicted_classes(classes)

    def __call__(self, frame: Frame, grid_size: tuple[int, ...]) -> np.ndarray:
        """Return the class probabilities for `frame`, averaged onto a grid: float32 of shape (*grid_size, L)."""
        return tf.image.resize(self._scorer(frame.to_rgb()).astype(np.float32), grid_size, "area").numpy()


@functools.cache
def list_bundled_classes() -> dict[str, ClassSet]:
    """Return the classes of each bundled model by name, without loading the models."""
    return {path.stem: read_model_classes(path) for path in sorted(BUNDLED_DIRECTORY.glob("*.keras"))}


def is_bundled_model(model: str) -> bool:
    """Return whether `models.load(model)` opens a bundled model by its name."""
    return find_model_file(model) == BUNDLED_DIRECTORY / f"{model}.keras"


def read_starting_model(root: Path) -> StartingModel | None:
    """Read the starting model of a dataset.

    Args:
        root: The dataset directory.

    Returns:
        The starting model, or None if the dataset has none.

    Raises:
        DataError: If the record is invalid, or names a model that is not bundled.
    """
    if not (path := root / _RECORD_PATH).exists():
        return None
    starting_model = read_json_record(path, StartingModel, _FORMAT_VERSION)
    if starting_model.name not in list_bundled_classes():
        raise DataError(
            f"{path} names the model {starting_model.name!r:.50}, but the bundled models are "
            f"{', '.join(list_bundled_classes())}. Correct or remove the file."
        )
    return starting_model


def write_starting_model(root: Path, starting_model: StartingModel | None) -> None:
    """Record `starting_model` for the dataset in `root`, or remove the record if it is None."""
    if starting_model is None:
        (root / _RECORD_PATH).unlink(missing_ok=True)
    else:
        write_json(root / _RECORD_PATH, starting_model, version=_FORMAT_VERSION)


@functools.cache
def _load_bundled_model(name: str) -> models.SegmentationModel:
    return models.load(BUNDLED_DIRECTORY / f"{name}.keras")
