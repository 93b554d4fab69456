"""Load a model from a run directory, a `.keras` file or the models bundled with the package."""

import json
import logging
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import msgspec

from agriseg_tf.backbones import DinoV2
from agriseg_tf.backbones.hub import DownloadError
from agriseg_tf.classes import ClassSet
from agriseg_tf.classes.role_migration import read_stored_classes
from agriseg_tf.errors import DataError
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.io.paths import PathLike
from agriseg_tf.models.base import SegmentationModel
from agriseg_tf.models.serialization import check_weights_source
from agriseg_tf.models.weight_transfer import find_encoders

MODEL_FILE = "model.keras"
SAMPLES_DIRECTORY = "export_samples"
BUNDLED_DIRECTORY = Path(__file__).parent.parent / "bundled"
MAX_MODEL_BYTES = 4 << 30

_MAX_CONFIG_BYTES = 16 << 20
_ARCHIVE_MEMBERS = {"metadata.json", "config.json", "model.weights.h5"}
# The Keras objects that a model can be compiled with. Layers are excluded, since some read files or load models.
_ALLOWED_KERAS_MODULES = "keras.optimizers", "keras.optimizers.schedules", "keras.metrics", "keras.losses"
_SERIALIZED_DATA_TYPES = "__tuple__", "__numpy__", "__tensor__"
_DECODE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    OSError,
    EOFError,
)


_logger = logging.getLogger(__name__)


class _HistorySummary(msgspec.Struct):
    """The fields of a run's `history.json` that describe its best model."""

    best: int | None = None
    never_predicted: dict[int, tuple[str, ...]] = {}


def find_model_file(model: PathLike) -> Path:
    """Return the `.keras` file that `model` refers to. An existing path takes precedence over a bundled name.

    Raises:
        DataError: If there is no such file.
    """
    path = Path(model) / MODEL_FILE if Path(model).is_dir() else Path(model)
    bundled_files = {file.stem: file for file in sorted(BUNDLED_DIRECTORY.glob("*.keras"))}
    if path.is_file():
        return path
    if str(model) in bundled_files:
        return bundled_files[str(model)]
    raise DataError(
        f"{path} does not exist. Pass a run directory, a .keras file or one of: {', '.join(bundled_files)}."
    )


def load(model: PathLike, *, image_size: tuple[int, int] | None = None) -> SegmentationModel:
    """Load a model, after checking that its file is intact and refers only to allowed objects.

    It needs no network access, except that `farm` downloads its encoder once.

    Args:
        model: A run directory (its best model), a `.keras` file, or the name of a bundled model.
        image_size: The working (height, width), if not the stored one. See `SegmentationModel.with_image_size`.

    Returns:
        The compiled model.

    Raises:
        DataError: If the file is missing, corrupt, of a newer format version, or not a model of this package.
        UsageError: If the model cannot run at `image_size`.
    """
    with _open_model_file(model) as (path, config):
        # An absolute path, since Keras treats a name that starts like a URL as one.
        loaded = keras.saving.load_model(path.absolute(), safe_mode=True)
    if (path.parent / SAMPLES_DIRECTORY).is_dir():
        loaded.export_samples = (path.parent / SAMPLES_DIRECTORY).absolute()
    if config["config"]["version"] < 3 and path.name == MODEL_FILE:
        loaded.never_predicted = _read_never_predicted(path.parent / "history.json")
    return loaded.with_image_size(image_size)


def _read_never_predicted(history_path: Path) -> tuple[str, ...]:
    """Return the attribute `never_predicted` of a run's best model, which format version 2 kept in the history."""
    try:
        history = msgspec.json.decode(history_path.read_bytes(), type=_HistorySummary)
    except FileNotFoundError:
        return ()
    except (OSError, msgspec.DecodeError) as error:
        _logger.warning("%s cannot be read: %s.", history_path, error)
        return ()
    return history.never_predicted.get(history.best or 0, ())


@contextmanager
def _open_model_file(model: PathLike) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the model's path and validated configuration. Errors of the block become a `DataError` with the path."""
    path = find_model_file(model)
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise DataError(f"{path} is not a complete .keras file. Pass the model that `agriseg train` wrote.")
    try:
        yield path, _validate_archive(path)
    except DownloadError as error:
        raise DataError(
            f"{model} needs its encoder from the Hugging Face hub, and it could not be downloaded "
            f"({type(error.__cause__).__name__}). Run this once with a connection, or copy ~/.cache/huggingface/hub "
            "from a computer that has. The model `offroad` needs no download."
        ) from error
    except (*_DECODE_ERRORS, zipfile.BadZipFile, zlib.error) as error:
        # Keras wraps the cause in an error that prints the model's entire configuration.
        cause: BaseException = error
        while not isinstance(cause, DataError) and (inner := cause.__cause__ or cause.__context__):
            cause = inner
        raise DataError(f"{path} cannot be opened: {str(cause)[:300]}") from None


def read_model_classes(model: PathLike) -> ClassSet:
    """Return a model's classes without building it, which takes seconds. The argument and errors are `load`'s."""
    with _open_model_file(model) as (_, config):
        return read_stored_classes(config["config"]["classes"], config["config"]["version"])


def save_bundled_model(model: SegmentationModel, name: str) -> Path:
    """Save `model` as the bundled model `name` and return its path. A frozen DINOv2 is left for the hub to supply."""
    for encoder in find_encoders(model):
        if isinstance(encoder, DinoV2):
            encoder.exclude_from_serialization()
    # A new optimizer has no moments, which would triple the file size.
    model.compile(optimizer=type(model.optimizer)(float(model.optimizer.learning_rate)))
    with write_atomically(BUNDLED_DIRECTORY / f"{name}.keras") as temporary_path:
        model.save(temporary_path)
    return BUNDLED_DIRECTORY / f"{name}.keras"


def _validate_archive(path: Path) -> dict[str, Any]:
    """Return the file's configuration, or raise if the file is corrupt or refers to an object that is not allowed."""
    with zipfile.ZipFile(path) as archive:
        if set(archive.namelist()) != _ARCHIVE_MEMBERS:
            raise DataError(f"it must hold only {', '.join(sorted(_ARCHIVE_MEMBERS))}.")
        size = sum(member.file_size for member in archive.infolist())
        if size > MAX_MODEL_BYTES or archive.getinfo("config.json").file_size > _MAX_CONFIG_BYTES:
            raise DataError(
                f"it is over the limit of {MAX_MODEL_BYTES >> 30} GB, or {_MAX_CONFIG_BYTES >> 20} MB of configuration."
            )
        # Keras ignores checksums, and would return a model with corrupt weights.
        if corrupt_member := archive.testzip():
            raise DataError(f"its {corrupt_member} is corrupt. Copy the file again.")
        config = json.loads(archive.read("config.json"))
    model_class = keras.saving.get_registered_object(config.get("registered_name"))
    is_segmentation_model = isinstance(model_class, type) and issubclass(model_class, SegmentationModel)
    if not is_segmentation_model or config["class_name"] != model_class.__name__:
        raise DataError(f"it holds a {config.get('class_name')!r}, which is not one of agriseg's models.")
    if path.parent != BUNDLED_DIRECTORY:
        check_weights_source(config["config"], allowed=(None,))
    for entry in _iterate_serialized_objects(config):
        if not _is_allowed_object(entry):
            raise DataError(f"it refers to a {entry['class_name']!r}, which agriseg's models do not use.")
    return config


def _iterate_serialized_objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and "class_name" in config:
        yield config
    for child in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _iterate_serialized_objects(child)


def _is_allowed_object(entry: dict[str, Any]) -> bool:
    """Return True for serialized data, registered objects, and Keras's optimizers, metrics and losses."""
    class_name = entry["class_name"]
    if class_name in _SERIALIZED_DATA_TYPES:
        return True
    if class_name == "function":
        name = entry["config"]
        is_builtin = entry.get("module") in ("builtins", *_ALLOWED_KERAS_MODULES) and hasattr(
            keras.metrics, name
        )
        return is_builtin or keras.saving.get_registered_object(name) is not None
    registered = keras.saving.get_registered_object(entry.get("registered_name"))
    return not class_name.startswith("__") and (
        registered is not None or entry.get("module") in _ALLOWED_KERAS_MODULES
    )
