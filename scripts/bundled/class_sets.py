"""The classes of the bundled models, and sets of them encoded as bit fields.

In a bit field, bit i is set if the pixel may have class index i.
"""

from collections.abc import Iterable

import numpy as np

from agriseg_tf.classes import VOID, ClassEntry, ClassSet
from agriseg_tf.classes.colors import parse_color


def _create_class_set(*rows: tuple[str, str, str | None]) -> ClassSet:
    return ClassSet(
        ClassEntry(class_id, name, parse_color(color), role)
        for class_id, (name, color, role) in enumerate(rows)
    )


FARM = _create_class_set(
    ("person", "#ff2d55", "living"),
    ("animal", "#ff9f0a", "living"),
    ("vehicle", "#0a3fd1", "obstacle"),
    ("object", "#00d5d5", "obstacle"),
    ("building", "#e58fc2", "obstacle"),
    ("fence", "#a9a35c", "obstacle"),
    ("tree", "#14632b", "obstacle"),
    ("grass", "#7ac943", "drivable"),
    ("soil", "#6b4423", "drivable"),
    ("paving", "#55585e", "drivable"),
    ("water", "#1f78b4", "obstacle"),
    ("sky", "#9fd8ff", "sky"),
    ("rock", "#b8a99a", "obstacle"),
    ("crop", "#d4e157", "crop"),
    ("stubble", "#9b59d0", "drivable"),
)
OFFROAD = _create_class_set(
    ("smooth trail", "#b2b099", "drivable"),
    ("traversable grass", "#80ff00", "drivable"),
    ("rough trail", "#9c4c1e", "drivable"),
    # An image does not show a puddle's depth, so it is neither drivable nor an obstacle.
    ("puddle", "#9b59d0", None),
    ("obstacle", "#00d5d5", "obstacle"),
    ("non-traversable low vegetation", "#00a000", "obstacle"),
    ("high vegetation", "#285000", "obstacle"),
    ("sky", "#9fd8ff", "sky"),
    ("person", "#ff2d55", "living"),
    ("animal", "#ff9f0a", "living"),
    ("vehicle", "#0a3fd1", "obstacle"),
    ("crop", "#ffe84a", "crop"),
)
# `soil` is everything but vegetation, including people, so it is not drivable.
PLANTS = _create_class_set(("soil", "#6b4423", None), ("plant", "#7ac943", "crop"))

_FARM_TO_OFFROAD = {
    **{name: [name] for name in ("person", "animal", "vehicle", "sky", "crop")},
    **{name: ["obstacle"] for name in ("object", "building", "fence")},
    "tree": ["high vegetation", "non-traversable low vegetation"],
    "grass": ["traversable grass"],
    "soil": ["smooth trail", "rough trail"],
    "stubble": ["traversable grass", "rough trail"],
    "paving": ["smooth trail"],
    # Seas and lakes would outnumber the real puddles.
    "water": ["puddle", "obstacle"],
    "rock": ["obstacle", "high vegetation"],
}


def encode_names(classes: ClassSet, names: Iterable[str]) -> int:
    """Return the bit field that allows exactly the classes in `names`."""
    return sum(1 << classes.names.index(name) for name in names)


def unpack_bits(bits: np.ndarray, class_count: int) -> np.ndarray:
    """Return bit fields of shape (...) as a bool array of shape (..., class_count)."""
    return bits[..., None] & (1 << np.arange(class_count, dtype=np.uint16)) > 0


def pack_bits(allowed: np.ndarray) -> np.ndarray:
    """Invert `unpack_bits`."""
    return allowed @ (1 << np.arange(allowed.shape[-1], dtype=np.uint16))


def convert_to_mask(bits: np.ndarray) -> np.ndarray:
    """Return the class index where a bit field allows exactly one class, and void elsewhere."""
    return np.where(np.bitwise_count(bits) == 1, np.bitwise_count(bits - 1), VOID).astype(np.uint8)


def convert_to_offroad(farm_bits: np.ndarray) -> np.ndarray:
    """Translate bit fields over the classes of `farm` to the classes of `offroad`."""
    bits = np.zeros_like(farm_bits)
    for farm_name, names in _FARM_TO_OFFROAD.items():
        bits[farm_bits & encode_names(FARM, [farm_name]) > 0] |= encode_names(OFFROAD, names)
    return bits
