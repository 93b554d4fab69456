"""The calibrations of ROS and OpenCV, converted to the dictionary that `Camera.from_config` takes."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from agriseg_tf.errors import DataError
from agriseg_tf.io.paths import PathLike
from agriseg_tf.io.text_files import read_bytes

YAML_SUFFIXES = ".yaml", ".yml"

_MAX_YAML_BYTES = 4 << 20
_MODELS = {
    "plumb_bob": "pinhole",
    "rational_polynomial": "pinhole",
    "equidistant": "fisheye",
    "fisheye": "fisheye",
}
# The keys of ROS, of OpenCV's samples and of a printed CameraInfo, in lower case and without underscores.
_MATRIX_KEYS = "cameramatrix", "k", "mtx"
_DISTORTION_KEYS = "distortioncoefficients", "distcoeffs", "distcoeff", "dist", "d"
_SIZE_KEYS = "cameraresolution", "imagesize"
_MAX_MATRIX_LENGTH = 14


def convert_calibration(
    size: tuple[float, float], matrix: Sequence[float], distortion: Sequence[float], distortion_model: str
) -> dict[str, Any]:
    """Convert the fields of a ROS `CameraInfo`.

    Args:
        size: The frame's (height, width).
        matrix: The 9 values of the camera matrix, row by row.
        distortion: The coefficients in OpenCV's order.
        distortion_model: ROS's name of the model. It may be empty unless there are 4 coefficients.

    Raises:
        DataError: If the camera is not calibrated, or its model is ambiguous or unsupported.
    """
    if len(matrix) != 9 or not matrix[0]:
        raise DataError(f"The camera matrix is {list(matrix)}, but must be 9 numbers from a calibration.")
    if not distortion_model and len(distortion) == 4 and any(distortion):
        raise DataError(
            "4 distortion coefficients fit both lens models. Add `distortion_model: equidistant` for a fisheye "
            "calibration, or `distortion_model: plumb_bob` for a pinhole one."
        )
    if (model := _MODELS.get(distortion_model or "plumb_bob")) is None:
        raise DataError(
            f"distortion_model is {distortion_model!r:.60}, but must be one of: {', '.join(_MODELS)}."
        )
    count = 4 if model == "fisheye" else 8
    if any(distortion[count:]):
        raise DataError(
            f"The {model} model has {count} distortion coefficients, not {len(distortion)}. Calibrate without the "
            "thin prism and tilted sensor models."
        )
    return {
        "size": size,
        "focal": (matrix[0], matrix[4]),
        "centre": (matrix[2], matrix[5]),
        "distortion": distortion[:count],
        "model": model,
    }


def read_calibration_yaml(path: PathLike) -> dict[str, Any]:
    """Read a file of ROS's `camera_calibration` or OpenCV's `FileStorage`.

    Raises:
        DataError: If the file is not YAML or lacks a valid field. The message names the file.
    """
    # OpenCV's directive "%YAML:1.0" is not valid YAML.
    text = re.sub(r"\A\s*%YAML.*", "", read_bytes(path, _MAX_YAML_BYTES).decode("utf-8-sig", "replace"))
    try:
        # BaseLoader constructs only strings, lists and dictionaries, and ignores the tag !!opencv-matrix.
        content = next(yaml.load_all(text, yaml.BaseLoader), None)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} cannot be read as YAML: {error}") from error
    entries = content.items() if isinstance(content, dict) else ()
    fields = {key.lower().replace("_", ""): value for key, value in entries}
    try:
        matrix = _get_numbers(fields, _MATRIX_KEYS, "camera_matrix")
        distortion = _get_numbers(fields, _DISTORTION_KEYS, "distortion_coefficients")
        model = {"0": "plumb_bob", "1": "equidistant"}.get(_get_text(fields, "fisheyemodel"), "")
        return convert_calibration(
            _get_size(fields), matrix, distortion, _get_text(fields, "distortionmodel") or model
        )
    except DataError as error:
        raise DataError(f"{path}: {error}") from error


def _get_text(fields: dict[str, Any], key: str) -> str:
    return fields[key] if isinstance(fields.get(key), str) else ""


def _get_size(fields: dict[str, Any]) -> tuple[float, float]:
    if fields.keys().isdisjoint(_SIZE_KEYS):
        size = [
            *_get_numbers(fields, ("imagewidth", "width"), "image_width"),
            *_get_numbers(fields, ("imageheight", "height"), "image_height"),
        ]
    else:
        size = _get_numbers(fields, _SIZE_KEYS, "image_size")
    if len(size) != 2:
        raise DataError(f"The image size is {size}, but must be one width and one height.")
    return size[1], size[0]


def _get_numbers(fields: dict[str, Any], keys: Sequence[str], name: str) -> list[float]:
    """Return the first of `keys` as a flat list. It may be a number, a list, a list of rows or a matrix node."""
    value = next((fields[key] for key in keys if key in fields), None)
    if value is None:
        raise DataError(f"The calibration has no {name}. Add it, or pass a ROS or OpenCV calibration file.")
    value = value.get("data") if isinstance(value, dict) else value
    rows: list[Any] = value if isinstance(value, list) else [value]
    try:
        # The slices bound the work on a file that is not a calibration.
        rows = [row[: _MAX_MATRIX_LENGTH + 1] if isinstance(row, list) else [row] for row in rows]
        return [float(number) for row in rows[: _MAX_MATRIX_LENGTH + 1] for number in row]
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must contain only numbers.") from error
