"""The part of a model's stored configuration that all families share, and its migrations."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from agriseg_tf.classes.role_migration import read_stored_classes
from agriseg_tf.errors import DataError
from agriseg_tf.io.json_files import check_format_version
from agriseg_tf.runtime.bands import BandSet

FORMAT_VERSION = 3

_Length = Annotated[int, msgspec.Meta(gt=0, le=1 << 20)]


class StoredMetadata(msgspec.Struct):
    """The stored attributes that are not constructor arguments. Field names are keys of `config.json`.

    Attributes:
        trained_on: Image keys separated by spaces, or None if they are unknown.
    """

    camera: dict[str, Any] | None
    trained_on: str | None
    temperature: Annotated[float, msgspec.Meta(gt=0, le=1e30)]
    needs_plain_moves: bool
    notice: str | None
    never_predicted: tuple[str, ...] = ()
    frame_size: tuple[_Length, _Length] | None = None
    ground_resolution: Annotated[float, msgspec.Meta(gt=0, le=1e30)] | None = None


def parse_config(config: Mapping[str, Any], family: str) -> tuple[dict[str, Any], StoredMetadata]:
    """Migrate a stored configuration to `FORMAT_VERSION` and validate it.

    Args:
        config: The result of `get_config` in this or any earlier release.
        family: The model class's `family`.

    Returns:
        The constructor's keyword arguments, and the remaining attributes.

    Raises:
        DataError: If the format version is newer than `FORMAT_VERSION`, or a value is invalid.
    """
    arguments = dict(config)
    check_format_version("The model", version := arguments.pop("version"), FORMAT_VERSION)
    if version < 2:
        arguments |= _get_version_2_additions(arguments, family)
    check_weights_source(arguments, allowed=(None, "pretrained"))
    stored = {name: arguments.pop(name) for name in StoredMetadata.__struct_fields__ if name in arguments}
    try:
        metadata = msgspec.convert(stored, StoredMetadata)
        if "bands" in arguments:
            arguments["bands"] = BandSet.from_config(arguments["bands"])
    except (msgspec.ValidationError, ValueError) as error:
        raise DataError(f"The model's configuration is invalid: {error}.") from error
    return arguments | {"classes": read_stored_classes(arguments["classes"], version)}, metadata


def check_weights_source(
    config: Mapping[str, Any], allowed: tuple[Literal["pretrained"] | None, ...]
) -> None:
    """Raise a `DataError` unless `config["weights"]` is in `allowed`, so that no file can name a path to read."""
    if config.get("weights", "") not in allowed:
        raise DataError("The model names weights outside its own file, so agriseg did not write it.")


def _get_version_2_additions(config: Mapping[str, Any], family: str) -> dict[str, Any]:
    """Return values for the keys that version 1 lacks, chosen so that the model's labels do not change."""
    has_unconstrained_tables = config.get("backbone") == "paper" or family == "superpixel-ssvm"
    additions = {"trained_on": None, "temperature": 1.0, "needs_plain_moves": has_unconstrained_tables}
    return additions | {"tiled": False} if "backbone" in config else additions
