"""An export's `classes.json`: its classes, any bands, and the identity of the model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from agriseg_tf.classes.colors import format_hex_color
from agriseg_tf.export.serving_graph import ServingGraph
from agriseg_tf.io.json_files import read_json, write_json
from agriseg_tf.runtime.metadata import CLASSES_FILE, FORMAT_VERSION, read_classes


def build_metadata(graph: ServingGraph) -> dict[str, Any]:
    """Return the content of `classes.json`. Its "model" is a digest of everything that determines the predictions."""
    model, classes = graph.model, graph.model.classes
    digest = xxhash.xxh3_64(
        repr((graph.camera, float(model.temperature), model.data_loader.size.fixed)).encode()
    )
    bands = {"bands": model.bands.get_config()} if model.bands else {}
    digest.update(repr(bands).encode() if bands else b"")
    for weight in graph.module.weights:
        digest.update(weight.numpy().tobytes())
    entries = zip(classes.ids, classes.names, classes.colors, classes.roles, strict=True)
    return {
        "classes": [
            {"index": index, "id": class_id, "name": name, "color": format_hex_color(color), "role": role}
            for index, (class_id, name, color, role) in enumerate(entries)
        ],
        **bands,
        "notice": model.notice,
        "model": digest.hexdigest(),
    }


def write_metadata(directory: Path, metadata: dict[str, Any]) -> Path:
    """Write `classes.json` into `directory`, and return its path."""
    write_json(directory / CLASSES_FILE, metadata, version=FORMAT_VERSION)
    return directory / CLASSES_FILE


def has_metadata(directory: Path, metadata: dict[str, Any]) -> bool:
    """Return whether `directory` already holds an export of the model that `metadata` describes."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = read_json(directory / CLASSES_FILE, version=FORMAT_VERSION)
        return stored | {"classes": read_classes(directory)} == metadata
    return False
