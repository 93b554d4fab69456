"""The frame metadata that `fit` records in a model: which images it trains on, and their camera.

A data loader serializes it into an entry of each batch, so it survives `take`, `map`, `cache` and `save`.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np
import tensorflow as tf

from agriseg_tf.camera import Camera
from agriseg_tf.data.dataset import hash_array

#: The name of the batch entry. It is uint8 of shape (B, n), because string tensors cannot be copied to a GPU.
PROVENANCE_KEY = "provenance"


class _SerializedProvenance(msgspec.Struct, array_like=True):
    image_keys: list[str]
    camera: dict[str, Any] | None
    frame_size: tuple[int, int] | None = None
    ground_resolution: float | None = None


class Provenance(NamedTuple):
    """What is known about the frames that are passed to `fit`.

    Attributes:
        image_keys: Each frame's `Frame.image_key`.
        camera: The camera with which they were undistorted, or None.
        is_declared: Whether they came from a data loader. If False, `camera` is unknown, and None.
        frame_size: Their most common (height, width).
        ground_resolution: The median of their metres per pixel, if any frame records it.
    """

    image_keys: frozenset[str] = frozenset()
    camera: Camera | None = None
    is_declared: bool = False
    frame_size: tuple[int, int] | None = None
    ground_resolution: float | None = None


def attach_provenance(batches: tf.data.Dataset, provenance: Provenance) -> tf.data.Dataset:
    """Return the (inputs, masks) `batches` with `provenance` in the entry `PROVENANCE_KEY` of their inputs."""
    camera_config = provenance.camera.get_config() if provenance.camera else None
    content = msgspec.msgpack.encode(
        _SerializedProvenance(
            sorted(provenance.image_keys), camera_config, provenance.frame_size, provenance.ground_resolution
        )
    )
    row = tf.constant(np.frombuffer(content, np.uint8))

    def attach_row(inputs: dict[str, tf.Tensor], masks: tf.Tensor) -> tuple:
        rows = tf.broadcast_to(row, (tf.shape(masks)[0], len(content)))
        return inputs | {PROVENANCE_KEY: tf.ensure_shape(rows, (masks.shape[0], len(content)))}, masks

    return batches.map(attach_row)


def get_provenance(inputs: Any, dtype: type = np.uint8) -> Provenance:
    """Read the provenance of the first argument of `fit`.

    Returns:
        For a data loader's batches, what the first batch declares. For an array of images, their digests as `dtype`.
        For any other input, an empty `Provenance`.
    """
    if isinstance(inputs, tf.data.Dataset):
        specs = inputs.element_spec[0] if isinstance(inputs.element_spec, tuple) else None
        if isinstance(specs, dict) and PROVENANCE_KEY in specs:
            for batch, *_ in inputs.take(1):
                return get_provenance(batch)
    elif isinstance(inputs, dict) and PROVENANCE_KEY in inputs:
        content = np.asarray(inputs[PROVENANCE_KEY][0]).tobytes()
        record = msgspec.msgpack.decode(content, type=_SerializedProvenance)
        camera = Camera.from_config(record.camera) if record.camera else None
        return Provenance(
            frozenset(record.image_keys), camera, True, record.frame_size, record.ground_resolution
        )
    elif isinstance(inputs, np.ndarray | tf.Tensor):
        return Provenance(frozenset(hash_array(image.astype(dtype)) for image in np.asarray(inputs)))
    return Provenance()
