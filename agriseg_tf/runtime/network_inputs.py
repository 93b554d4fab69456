"""The inputs of the runner's network graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .bands import BandSet
from .resizing import compute_working_size, resize_to_planes

#: The names of each input's height and width in the graph.
INPUT_DIMENSIONS = {"planes": ("height", "width"), "encoder_planes": ("encoder_height", "encoder_width")}


def prepare_network_inputs(
    settings: Mapping[str, Any], image: np.ndarray, bands: BandSet | None = None
) -> dict[str, np.ndarray]:
    """Resize an undistorted image (H, W, C) to each of the network's inputs, as the export's `settings` specify."""
    # A graph that resizes frames itself also normalizes them.
    if bands and settings["working_size"]:
        image = bands.normalize_image(image)
    sources = {"planes": (image, settings["working_size"])}
    if settings.get("encoder_size"):
        sources["encoder_planes"] = image[..., :3], settings["encoder_size"]
    return {
        name: resize_to_planes(pixels, compute_working_size(rule, *image.shape[:2]))
        for name, (pixels, rule) in sources.items()
    }


def get_input_dimensions(inputs: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Return the value of each of the graph's symbolic dimensions for `inputs`."""
    return {
        dimension: length
        for name, planes in inputs.items()
        for dimension, length in zip(INPUT_DIMENSIONS[name], planes.shape[2:])
    }
