"""Readers for the training datasets.

The datasets have different classes, so each reader gives every pixel the set of `farm` classes that it may have.
"""

import csv
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from class_sets import FARM, OFFROAD, encode_names
from PIL import Image

from agriseg_tf.classes import VOID
from agriseg_tf.data import read_image
from agriseg_tf.data.splits import sample_evenly

#: The column of VegAnn's table that holds the first of its five official splits.
VEGANN_SPLIT_COLUMN = "TVT-split1"

_OUTDOOR_CLASSES = FARM.names[:13]
# The README shows predictions for this image, so no model may train on it.
_README_IMAGE = "000000367818"
# Fully labelled `outdoor` images that are held out for temperature scaling.
_CALIBRATION_IMAGES = [f"{number:012}" for number in (127, 872, 10014, 10125, 11149, 13291)]
# Model-labelled: in these YCOR frames, the region labelled as a puddle is dry.
_DRY_PUDDLE_FRAMES = "0007", "0162", "0305", "0306", "0309", "0310", "0372", "0376", "0500"
# For each class id of a dataset, the `farm` classes that it may be.
_YCOR_TO_FARM = [
    *(["soil", "paving"], ["grass", "soil"], ["soil"], ["water"], _OUTDOOR_CLASSES),
    *(["grass", "tree"], ["tree", "grass"], ["sky"]),
]
_SOY_TO_FARM = [["soil"], ["grass", "crop"], ["grass"], ["crop"]]
# Consecutive soy frames are nearly identical.
_SOY_FRAME_STEP = 27
_VEGANN_IMAGES_PER_SPECIES = 8
_VEGANN_UNKNOWN_SPECIES = "Mix", "Na"


@dataclass
class AnnotatedImage:
    """An image with a set of allowed classes for each pixel.

    Attributes:
        source: The name of its dataset.
        name: Its file name without the suffix.
        image: uint8 RGB of shape (H, W, 3).
        bits: uint16 bit fields of shape (h, w), which cover the image at any resolution.
    """

    source: str
    name: str
    image: np.ndarray
    bits: np.ndarray


def resize_nearest(array: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize a mask or bit fields to `size`, which is (height, width)."""
    return cv2.resize(array, (size[1], size[0]), interpolation=cv2.INTER_NEAREST_EXACT)


def list_images(root: Path, split: str = "train") -> list[Path]:
    """Return the images of one split of the dataset directory `root`, sorted by name."""
    paths = sorted((root / split / "images").glob("*.jpg"))
    if not paths:
        raise FileNotFoundError(f"{root / split / 'images'} contains no .jpg file.")
    return paths


def read_class_ids(image_path: Path) -> np.ndarray:
    """Return the mask of the image at `image_path`, as the dataset's class ids."""
    path = image_path.parents[1] / "masks" / f"{image_path.stem}.png"
    with Image.open(path) as mask:
        return np.array(mask)


def read_outdoor(data: Path, *, calibration: bool = False) -> list[AnnotatedImage]:
    """Read the training images of `data`/outdoor, or with `calibration=True` those that are held out."""
    annotated_images = []
    for path in list_images(data / "outdoor"):
        if path.stem != _README_IMAGE and (path.stem in _CALIBRATION_IMAGES) == calibration:
            class_ids = read_class_ids(path)
            bits = _map_class_ids(class_ids, [[name] for name in _OUTDOOR_CLASSES])
            # Most of these masks are void. The model-labelled boxes list what the void contains.
            bits = np.where(class_ids == VOID, _draw_boxes(bits.copy(), "outdoor_boxes.csv", path.stem), bits)
            annotated_images.append(AnnotatedImage("outdoor", path.stem, read_image(path), bits))
    return annotated_images


def read_fields(data: Path) -> list[AnnotatedImage]:
    """Read `data`/fields/train, which has no masks. Its model-labelled boxes list the allowed classes."""
    annotated_images = []
    for name in _read_boxes("fields_train_boxes.csv"):
        image = read_image(data / "fields" / "train" / f"{name}.jpg")
        bits = np.full(image.shape[:2], encode_names(FARM, FARM.names), np.uint16)
        _draw_boxes(bits, "fields_train_boxes.csv", name)
        annotated_images.append(AnnotatedImage("fields", name, image, bits))
    return annotated_images


def read_ycor_mask(image_path: Path) -> np.ndarray:
    """Return a YCOR mask, whose ids are the first class indices of `offroad`, with dry puddles as void."""
    mask = read_class_ids(image_path)
    if image_path.parents[1].name == "train" and image_path.stem in _DRY_PUDDLE_FRAMES:
        mask[mask == OFFROAD.names.index("puddle")] = VOID
    return mask


def read_ycor(data: Path, frame_step: int) -> list[AnnotatedImage]:
    """Read one in `frame_step` training frames of `data`/ycor."""
    # YCOR has no class for people or vehicles, and often labels them as terrain.
    unlabelled_bits = encode_names(FARM, ["person", "vehicle"])
    return [
        AnnotatedImage(
            "ycor",
            path.stem,
            read_image(path),
            _map_class_ids(read_ycor_mask(path), _YCOR_TO_FARM) | unlabelled_bits,
        )
        for path in list_images(data / "ycor")[::frame_step]
    ]


def read_soy(data: Path) -> list[AnnotatedImage]:
    """Read a few training frames of `data`/soy."""
    return [
        AnnotatedImage("soy", path.stem, read_image(path), _map_class_ids(read_class_ids(path), _SOY_TO_FARM))
        for path in list_images(data / "soy")[::_SOY_FRAME_STEP]
    ]


def list_vegann_rows(root: Path, split: str) -> list[dict[str, str]]:
    """Return the rows of VegAnn's table for `split`, which is "Training", "Validation" or "Test"."""
    with (root / "VegAnn_dataset.csv").open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file, delimiter=";") if row[VEGANN_SPLIT_COLUMN] == split]


def read_vegann_pair(root: Path, row: dict[str, str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the image of a row of VegAnn's table, and its mask with 1 for vegetation and 0 elsewhere."""
    mask = read_image(root / "annotations_original" / row["Name"])[..., 0] > 127
    return read_image(root / "images" / row["Name"]), mask.astype(np.uint8)


def read_vegann(root: Path) -> list[AnnotatedImage]:
    """Read a few training images of each species in VegAnn. Grassland is `grass`, and any other is `crop`."""
    rows_by_species = defaultdict(list)
    for row in list_vegann_rows(root, "Training"):
        if row["Species"] not in _VEGANN_UNKNOWN_SPECIES:
            rows_by_species[row["Species"]].append(row)
    annotated_images = []
    for species, rows in rows_by_species.items():
        name = "grass" if species == "Grassland" else "crop"
        for row in sample_evenly(rows, _VEGANN_IMAGES_PER_SPECIES):
            image, mask = read_vegann_pair(root, row)
            # The gaps in a closed canopy are part of the crop, as they are in a field seen from afar.
            background = ["soil", name] if mask.mean() > 0.5 else ["soil", "water"]
            bits = _map_class_ids(mask, [background, [name]])
            annotated_images.append(AnnotatedImage("vegann", Path(row["Name"]).stem, image, bits))
    return annotated_images


def _map_class_ids(class_ids: np.ndarray, names_by_id: Sequence[Iterable[str]]) -> np.ndarray:
    table = np.full(VOID + 1, encode_names(FARM, _OUTDOOR_CLASSES), np.uint16)
    table[: len(names_by_id)] = [encode_names(FARM, names) for names in names_by_id]
    return table[class_ids]


@functools.cache
def _read_boxes(file_name: str) -> dict[str, list[dict[str, str]]]:
    boxes: dict[str, list[dict[str, str]]] = {}
    with Path(__file__).with_name(file_name).open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            boxes.setdefault(row["image"], []).append(row)
    return boxes


def _draw_boxes(bits: np.ndarray, file_name: str, image_name: str) -> np.ndarray:
    """Fill each box of the image with its classes, in file order. Coordinates are percentages of each side."""
    height, width = bits.shape
    for box in _read_boxes(file_name).get(image_name, ()):
        rows = slice(int(box["top"]) * height // 100, int(box["bottom"]) * height // 100)
        columns = slice(int(box["left"]) * width // 100, int(box["right"]) * width // 100)
        bits[rows, columns] = encode_names(FARM, box["classes"].split())
    return bits
