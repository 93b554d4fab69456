"""The options of a training run, and their stored form."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import msgspec

from agriseg_tf.errors import UsageError
from agriseg_tf.io.input_tracker import to_path_list
from agriseg_tf.io.paths import PathLike
from agriseg_tf.mapping import MappingLike, read_mapping

#: The version of the rules by which a new run derives its training data. See `training.v2_migration`.
DATA_VERSION = 3


@dataclass(frozen=True)
class Settings:
    """The options of `agriseg train`. None means the default, or with `resume`, the run's stored value.

    Attributes:
        model: A key of `models.FAMILIES`; "deep-ssvm" by default.
        backbone: "accurate" by default, or that of `init`.
        epochs: The exact number of epochs. By default it follows from the data, and is reduced if validation plateaus.
        batch_size, learning_rate, image_size: By default those of the backbone.
        seed: The random seed, 0 by default.
        weights: A hub name or local directory for the encoder's pretrained weights, or "none".
        transfer: Whether to add an ImageNet classifier's probabilities, as Houthooft's paper does.
        init: A model to fine-tune, whose classes may differ.
        teacher: A model that labels the dataset's unlabelled frames and those of `footage`.
        footage: Videos, bags and directories of images. `topic`, `corrected` and `bit_depth` are as for
            `predict_files`.
        mapping: The dataset's name for each class of `init` or `teacher` that it names differently, as a dict or a
            CSV file.
        fill_void: Treat all void pixels of the training masks as unlabelled, and fill them in. By default only pixels
            that are recorded as unlabelled are filled.
        teacher_frames: The maximum number of frames that only the teacher labels, 500 by default.
    """

    model: str | None = None
    backbone: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    image_size: tuple[int, int] | None = None
    seed: int | None = None
    weights: str | None = None
    transfer: bool | None = None
    init: str | None = None
    teacher: str | None = None
    footage: Sequence[PathLike] | None = None
    topic: str | None = None
    corrected: bool | None = None
    mapping: MappingLike | None = None
    fill_void: bool | None = None
    teacher_frames: int | None = None
    bit_depth: int | None = None

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the fields that are not None."""
        return {name: value for name, value in asdict(self).items() if value is not None}


class RunRecord(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The content of `settings.json`: the fields of `Settings`, and three that describe the run.

    Attributes:
        data_key: The digest of the data, from `hash_dataset`.
        data_version: The version of the rules that derived the training data. Files before version 3 imply 2.
        adaptive_length: Whether `epochs` is a default, which a validation plateau may reduce.
    """

    model: str | None = None
    backbone: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    image_size: tuple[int, int] | None = None
    seed: int | None = None
    weights: str | None = None
    transfer: bool | None = None
    init: str | None = None
    teacher: str | None = None
    footage: list[str] | None = None
    topic: str | None = None
    corrected: bool | None = None
    mapping: dict[str, str] | None = None
    fill_void: bool | None = None
    teacher_frames: int | None = None
    bit_depth: int | None = None
    data_key: str
    data_version: int = 2
    adaptive_length: bool = False

    def to_settings(self) -> Settings:
        """Return the fields that are options."""
        return Settings(**{field.name: getattr(self, field.name) for field in fields(Settings)})


def normalize_settings(settings: Settings) -> Settings:
    """Return `settings` in their stored form: paths as strings, and the mapping read, since its file may change."""
    values: dict[str, Any] = {
        name: str(value) for name in ("init", "weights") if (value := getattr(settings, name))
    }
    # A resumed run reads these paths again, possibly from another working directory.
    if settings.teacher:
        teacher = Path(settings.teacher)
        values["teacher"] = str(teacher.absolute() if teacher.exists() else teacher)
    if settings.footage:
        values["footage"] = [str(path.absolute()) for path in to_path_list(settings.footage)]
    return replace(settings, **values, mapping=read_mapping(settings.mapping) or None)


def merge_resumed_settings(stored: Settings, requested: Settings, run_path: Path) -> Settings:
    """Return the `stored` settings of the run at `run_path`, with `requested.epochs` if that is set.

    Raises:
        UsageError: If `requested` sets any other option to a different value.
    """
    zero_defaults = {"seed": 0, "fill_void": False}
    for name, value in requested.get_explicit_values().items():
        stored_value = getattr(stored, name)
        if name != "epochs" and value != (zero_defaults.get(name) if stored_value is None else stored_value):
            raise UsageError(
                f"{run_path} started with `{name}` {'at its default' if stored_value is None else stored_value}, so "
                f"it cannot resume with {value}. Omit that option, or start a new run."
            )
    return replace(stored, epochs=requested.epochs or stored.epochs)
