"""Samples: named, spatially aligned arrays, each with a declared role."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, Self

import numpy as np


class ArrayRole(Enum):
    """What an array of a sample represents. The role decides how it is resampled and padded."""

    #: (H, W, C) intensities of any dtype, with any number of bands.
    IMAGE = auto()
    #: (h, w, C) output of a frozen stage.
    FEATURES = auto()
    #: (H, W) uint8 class indices, with 255 for void.
    MASK = auto()
    #: (h, w, L) class probabilities. All zeros means that the position has none.
    SOFT_LABELS = auto()
    #: (h, w, L) uint8, with 1 for each class that the position may have. All ones means no constraint.
    ALLOWED_CLASSES = auto()


class Sample(dict[str, np.ndarray]):
    """Arrays by name. Each covers the same region at its own resolution, so they are cropped and flipped together.

    The standard names are "images" (the image at its original size), "pixels" (at the network's input size), "mask"
    and "teacher". Frozen stages and `Frame.targets` add others.

    Attributes:
        roles: The role of each array.
    """

    def __init__(self) -> None:
        super().__init__()
        self.roles: dict[str, ArrayRole] = {}

    def add_array(self, name: str, array: np.ndarray, role: ArrayRole) -> Self:
        """Store `array` under `name` with its `role`, and return this sample."""
        self[name], self.roles[name] = array, role
        return self

    def add_sample(self, other: Sample) -> Self:
        """Store all arrays of `other` with their roles, and return this sample."""
        self.update(other)
        self.roles.update(other.roles)
        return self

    def map_arrays(self, transform: Callable[[np.ndarray, ArrayRole], np.ndarray]) -> Sample:
        """Return a new sample in which each array is replaced by `transform(array, role)`."""
        result = Sample()
        for name, array in self.items():
            result.add_array(name, transform(array, self.roles[name]), self.roles[name])
        return result


class TrainingTarget(NamedTuple):
    """An array that supervises a frame in addition to its mask.

    Attributes:
        role: `SOFT_LABELS` or `ALLOWED_CLASSES`.
        read: Returns the (h, w, L) array, which covers the frame at any resolution.
    """

    role: ArrayRole
    read: Callable[[], np.ndarray]
