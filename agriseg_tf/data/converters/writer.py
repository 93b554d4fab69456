"""The interface of a format writer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agriseg_tf.classes import ClassSet


class ConvertedFrame(NamedTuple):
    """A frame in the output.

    Attributes:
        stem: Its name, which is unique across all splits.
        file_name: The name of its image file.
        size: (height, width).
    """

    split: str
    stem: str
    file_name: str
    size: tuple[int, int]


class FormatWriter[Annotation](ABC):
    """Writes one annotation format. `write_frame` is called for each frame, and then `write_index` once.

    Args:
        directory: An empty directory to write to.
        classes: The classes that masks contain indices of.

    Attributes:
        classes: The classes for the output's `classes.csv`. A format may change their colours.
    """

    def __init__(self, directory: Path, classes: ClassSet) -> None:
        self.directory, self.classes = directory, classes

    def get_image_directory(self, split: str) -> Path:
        """Return the directory for the images of `split`."""
        return self.directory / "images" / split

    @abstractmethod
    def write_frame(self, frame: ConvertedFrame, mask: np.ndarray) -> Annotation:
        """Encode a uint8 mask of class indices, and return what `write_index` needs. Must be thread-safe."""

    @abstractmethod
    def write_index(self, frames: Sequence[tuple[ConvertedFrame, Annotation]]) -> list[str]:
        """Write the files that describe all frames, and return notes for the user."""
