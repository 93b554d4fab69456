"""The frames of a directory that is being labeled, and the paths of their images and masks."""

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from agriseg_tf.data.bands import BANDS_FILE, find_band_indices, measure_ranges, read_band_table
from agriseg_tf.data.layout import find_split_directories, index_frames_by_stem, index_images_by_stem
from agriseg_tf.data.unlabelled_index import LABELLING_DIRECTORY, get_index_key
from agriseg_tf.errors import DataError
from agriseg_tf.io.paths import get_natural_sort_key
from agriseg_tf.media.band_files import BandFiles, read_band_image, read_sample_types
from agriseg_tf.media.derived_files import DerivedFileIndex
from agriseg_tf.media.images import open_oriented_image, read_image
from agriseg_tf.runtime.bands import BandSet

#: Relative to the dataset root. This file records that the tool created `images/` by copying loose images.
LOOSE_IMAGES_MARKER = Path(LABELLING_DIRECTORY, "v1", "loose_photos")

type FrameState = Literal["unlabeled", "started", "done"]
type FileSignature = tuple[int, int, int] | None


@dataclass(eq=False)
class FrameRecord:
    """One frame. Records compare and hash by identity.

    Attributes:
        name: The split and stem, such as `val/north_0012`.
        key: The identifier in URLs. It depends on the dataset, so a stale tab cannot edit another dataset.
        source_path: The existing image file, or that of the first band.
        image_path, mask_path: The image and mask paths in the dataset layout. They may not exist yet.
        state: "unlabeled" without a mask, "started" if the mask has unlabeled pixels, and otherwise "done".
        mask_signature: The signature of the mask file from which `state` was read.
        band_files, bands: The files of its bands and the dataset's measured bands, or None in an RGB dataset.
    """

    name: str
    key: str
    source_path: Path
    image_path: Path
    mask_path: Path
    state: FrameState = "unlabeled"
    mask_signature: FileSignature = None
    band_files: BandFiles | None = None
    bands: BandSet | None = None

    def read_image(self) -> np.ndarray:
        """Read the uint8 RGB image that the pages show, which is the view of any bands."""
        return (
            self.bands.render_view(self.read_bands(self.bands))
            if self.bands
            else read_image(self.source_path)
        )

    def read_bands(self, bands: BandSet) -> np.ndarray:
        """Read the raw values of `bands`, which the dataset must have."""
        indices = find_band_indices(self.bands, bands, self.source_path)
        if self.bands and self.band_files:
            return read_band_image(self.band_files, self.bands).take(indices, 2)
        return read_image(self.source_path).take(indices, 2)

    def read_size(self) -> tuple[int, int]:
        """Read the image's (height, width)."""
        if self.bands:
            height, width, _ = self.read_bands(self.bands).shape
            return height, width
        with open_oriented_image(self.source_path) as image:
            return image.height, image.width


def find_frames(root: Path, dataset_key: str) -> list[FrameRecord]:
    """List the frames under `root`, by split and then in natural order.

    Args:
        root: A dataset, or a directory of loose images.
        dataset_key: The identifier of `root`, from which the frame keys are derived.

    Returns:
        A record for each image, with the default `state`. Loose predictions and overlays are excluded.

    Raises:
        DataError: If two images or two masks of a split have the same stem, or the bands are invalid.
    """
    errors: list[str] = []
    split_directories = list(find_split_directories(root).values())
    # An image beside `images/` or the splits is a legend or similar, unless this tool created `images/`.
    has_loose_images = not split_directories or (root / LOOSE_IMAGES_MARKER).exists()
    frames, derived_files, bands = [], DerivedFileIndex(), read_band_table(root)
    if bands and has_loose_images:
        raise DataError(
            f"{root} has a {BANDS_FILE}, so its images must be in images/ or train/images/. Move them."
        )
    for directory in split_directories or [root]:
        images = index_frames_by_stem(directory / "images", bands, errors)
        if has_loose_images and directory == root:
            loose_images = index_frames_by_stem(directory, None, errors, allow_subdirectories=True)
            images = {
                stem: pair for stem, pair in loose_images.items() if pair[0] not in derived_files
            } | images
        masks = index_images_by_stem(directory / "masks", errors)
        for stem in sorted(images, key=get_natural_sort_key):
            (path, band_files), name = images[stem], get_index_key(root, directory, stem)
            source_path = band_files[bands.patterns[0]] if bands and band_files else path
            image_path = directory / "images" / source_path.name
            mask_path = masks.get(stem, directory / "masks" / f"{path.stem}.png")
            frames.append(
                FrameRecord(
                    name,
                    hash_text(dataset_key + name),
                    source_path,
                    image_path,
                    mask_path,
                    band_files=band_files,
                )
            )
    if errors:
        raise DataError("\n".join(errors))
    if bands and frames:
        _measure_bands(frames, bands)
    return frames


def _measure_bands(frames: list[FrameRecord], bands: BandSet) -> None:
    """Give every frame `bands`, as measured on the first split, which is "train" if that exists."""
    directory = frames[0].source_path.parent
    files = [
        frame.band_files for frame in frames if frame.band_files and frame.source_path.parent == directory
    ]
    bands = read_sample_types(files[0], bands)
    bands = measure_ranges(bands, [partial(read_band_image, band_files, bands) for band_files in files])
    for frame in frames:
        frame.bands = bands


def get_file_signature(path: Path) -> FileSignature:
    """Return a value that changes when a file or a directory's entries are written, or None if `path` is missing."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def hash_text(text: str) -> str:
    """Return a digest of 16 hex digits. Access tokens and browser storage keys depend on it, so it must not change."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]
