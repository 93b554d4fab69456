"""Copy a dataset with 5% of its training masks corrupted by typical annotation and conversion errors.

    python benchmarks/inject_label_noise.py DATA COPY [--seed N]

COPY/corrupted.json records the corruption of each frame.
"""

import argparse
import itertools
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from scipy import ndimage
from skimage.measure import label as label_components

from agriseg_tf.classes import VOID
from agriseg_tf.data import load
from agriseg_tf.data.masks import write_mask

CORRUPTED_FRACTION = 0.05
# The minimum fraction of the frame for a swapped class or a removed object.
_MIN_AREA_FRACTION = 0.005


def make_blank(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """Fill the mask with its most frequent class, as a tool exports a frame without annotations."""
    return np.full_like(mask, np.bincount(mask[mask != VOID]).argmax())


def flip_mask(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    return np.flip(mask, rng.integers(2))


def shift_mask(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """Shift the mask by 3 to 8% of its width, in a random direction."""
    length, angle = rng.uniform(0.03, 0.08) * mask.shape[1], rng.uniform(0, 2 * np.pi)
    return ndimage.shift(mask, (length * np.sin(angle), length * np.cos(angle)), order=0, mode="nearest")


def swap_classes(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    present = np.flatnonzero(np.bincount(mask[mask != VOID]) >= _MIN_AREA_FRACTION * mask.size)
    if len(present) < 2:
        return None
    first, second = rng.choice(present, 2, replace=False).astype(np.uint8)
    return np.where(mask == first, second, np.where(mask == second, first, mask))


def remove_object(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """Replace one region of up to a tenth of the frame with the most frequent class around it."""
    regions = label_components(mask, background=VOID, connectivity=2)
    area_fractions = np.bincount(regions.ravel())[1:] / mask.size
    for index in rng.permutation(
        np.flatnonzero((area_fractions >= _MIN_AREA_FRACTION) & (area_fractions <= 0.1))
    ):
        inside = regions == index + 1
        neighbours = mask[(cv2.dilate(inside.view(np.uint8), None) > 0) & ~inside & (mask != VOID)]
        if neighbours.size:
            return np.where(inside, np.uint8(np.bincount(neighbours).argmax()), mask)
    return None


CORRUPTIONS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray | None]] = {
    "blank": make_blank,
    "flipped": flip_mask,
    "shifted": shift_mask,
    "swapped": swap_classes,
    "left_out": remove_object,
}


def corrupt_masks(
    frame_count: int, get_mask: Callable[[int], np.ndarray], seed: int
) -> dict[int, tuple[str, np.ndarray]]:
    """Return the kind and new mask for `CORRUPTED_FRACTION` of the frames, by index, cycling through the kinds."""
    rng, kinds = np.random.default_rng(seed), itertools.cycle(CORRUPTIONS)
    corrupted: dict[int, tuple[str, np.ndarray]] = {}
    kind = next(kinds)
    for index in rng.permutation(frame_count).tolist():
        mask = get_mask(index)
        corrupted_mask = CORRUPTIONS[kind](mask, rng)
        if corrupted_mask is not None and np.mean(corrupted_mask != mask) >= _MIN_AREA_FRACTION:
            corrupted[index], kind = (kind, corrupted_mask), next(kinds)
            if len(corrupted) == round(CORRUPTED_FRACTION * frame_count):
                break
    return corrupted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("copy", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    shutil.copytree(args.data, args.copy, copy_function=shutil.copyfile)
    data = load(args.data)
    frames = data.frames("train")
    corrupted = corrupt_masks(len(frames), lambda index: frames[index].mask(), args.seed)
    for index, (_, mask) in corrupted.items():
        path = args.copy / "train/masks" / f"{Path(frames[index].name).stem}.png"
        write_mask(path, np.ascontiguousarray(mask), data.classes)
    kinds = {Path(frames[index].name).stem: kind for index, (kind, _) in corrupted.items()}
    (args.copy / "corrupted.json").write_text(json.dumps(kinds, indent=1))


if __name__ == "__main__":
    main()
