"""The file names of an ONNX export, and reading its two JSON files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .legacy_roles import is_living_name

#: The format version of both `CLASSES_FILE` and `SETTINGS_FILE`.
FORMAT_VERSION = 2
CLASSES_FILE = "classes.json"
SETTINGS_FILE = "runner/settings.json"
NETWORK_FILE = "runner/network.onnx"
DECODER_FILE = "runner/decoder.onnx"


def read_settings(directory: Path) -> dict[str, Any]:
    """Read the runner's settings: the lens parameters and the working size of each network input.

    Raises:
        FileNotFoundError: If `directory` is not an ONNX export.
        ValueError: If the file is corrupt or has an unsupported version.
    """
    return _read_versioned_json(directory, SETTINGS_FILE)


def read_classes(directory: Path) -> list[dict[str, Any]]:
    """Read the `index`, `id`, `name`, `color` and `role` of each class, in label order.

    Raises:
        FileNotFoundError: If `directory` is not an export.
        ValueError: If the file is corrupt or has an unsupported version.
    """
    content = _read_versioned_json(directory, CLASSES_FILE)
    if content["version"] == 1:
        for entry in content["classes"]:
            entry["role"] = "living" if is_living_name(entry["name"]) else None
    return content["classes"]


def _read_versioned_json(directory: Path, name: str) -> dict[str, Any]:
    path = directory / name
    if not path.is_file():
        raise FileNotFoundError(
            f"{directory} has no {name}. Pass the complete output directory of an ONNX export."
        )
    try:
        content = json.loads(path.read_bytes())
        version = content["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is corrupt ({error!r}). Copy or export it again.") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version!r}, but this runner reads versions 1 to {FORMAT_VERSION}. "
            f"Use the segmenter.py in {directory}."
        )
    return content
