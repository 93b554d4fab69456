import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from agriseg_tf.data import load


class ExportBuilder:
    """Writes the files of a synthetic export, whose images are 40 pixels high and 60 wide."""

    def __init__(self, root):
        self.root = root

    def prepare_path(self, name):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    def write_image(self, name, seed=None, **options):
        rng = np.random.default_rng(zlib.crc32(str(seed or self.root / name).encode()))
        Image.fromarray(rng.integers(0, 256, (40, 60, 3), np.uint8)).save(self.prepare_path(name), **options)

    def write_mask(self, name, left=0, right=1):
        """Write a mask whose halves have the ids or colours `left` and `right`."""
        Image.fromarray(np.array([[left] * 30 + [right] * 30] * 40, np.uint8)).save(self.prepare_path(name))

    def write_text(self, name, content):
        self.prepare_path(name).write_text(
            content if isinstance(content, str) else json.dumps(content), "utf-8"
        )

    def write_pairs(self, *stems):
        for stem in stems:
            self.write_image(f"images/{stem}.jpg")
            self.write_mask(f"masks/{stem}.png")


@pytest.fixture
def export(tmp_path):
    return ExportBuilder(tmp_path / "source")


@pytest.fixture
def second_export(tmp_path):
    return ExportBuilder(tmp_path / "second")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "dataset"


@pytest.fixture
def read_masks():
    """A function that loads a dataset, and returns each mask as an array of class names, by stem."""

    def read_named_masks(directory):
        dataset = load(directory)
        names = np.array([*dataset.classes.names, *["void"] * (256 - len(dataset.classes))])
        return {
            Path(frame.name).stem: names[frame.mask()]
            for frames in dataset.splits.values()
            for frame in frames
        }

    return read_named_masks


@pytest.fixture
def read_splits():
    """A function that loads a dataset, and returns each frame's split, by stem."""

    def read_frame_splits(directory):
        splits = load(directory, record=False).splits
        return {Path(frame.name).stem: split for split, frames in splits.items() for frame in frames}

    return read_frame_splits
