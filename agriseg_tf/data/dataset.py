"""Frames and datasets, backed by files or by arrays in memory."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np
import xxhash

from agriseg_tf.camera import Camera
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data.bands import (
    BANDS_FILE,
    create_band_set,
    find_band_indices,
    measure_ranges,
    write_band_table,
)
from agriseg_tf.data.frame_metadata import FrameMetadata, write_metadata_file
from agriseg_tf.data.leakage_filter import LeakageFilter
from agriseg_tf.data.masks import count_values, read_ids, write_ids, write_mask
from agriseg_tf.data.sample import TrainingTarget
from agriseg_tf.data.sparse_masks import UNLABELLED_CHUNK, encode_unlabelled_record
from agriseg_tf.data.splits import SPLITS
from agriseg_tf.data.undistortion_policy import resolve_undistortion
from agriseg_tf.data.unlabelled_index import UNLABELLED_INDEX_FILE, get_index_key, write_unlabelled_index
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.input_tracker import make_unique_stems
from agriseg_tf.io.output_directory import open_output
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.band_files import write_band_image
from agriseg_tf.media.images import write_image
from agriseg_tf.runtime.bands import BandSet, get_sample_type

type ArrayReader = Callable[[], np.ndarray]


@dataclass(frozen=True, eq=False)
class Frame:
    """An image and its mask, both read on demand, with the metadata that is available without reading them.

    Attributes:
        name: The image's path, or a generated name for a frame in memory.
        image: Returns uint8 RGB of shape (H, W, 3), or with `bands`, their raw float32 values of shape (H, W, C).
        mask: Returns uint8 class indices of shape (H, W), with 255 for void.
        size: (H, W).
        image_key, mask_key: Digests that identify those two arrays.
        pixel_counts: The number of mask pixels with each value from 0 to 255.
        metadata: The source video, time, recording and camera, where they are known.
        has_mask: Whether the mask is ground truth. If False, `mask` returns all void, or a teacher's labels.
        read_unlabelled: Returns a bool array of the void pixels that are declared as unlabelled, or is None if
            there are none. Training fills in unlabelled pixels, and ignores all other void pixels.
        targets: Further supervision, such as a teacher's scores, by the name that it has in a batch.
        bands: The bands of `image`, or None for 8-bit RGB.
    """

    name: str
    image: ArrayReader = field(repr=False)
    mask: ArrayReader = field(repr=False)
    size: tuple[int, int]
    image_key: str = field(repr=False)
    mask_key: str = field(repr=False)
    pixel_counts: np.ndarray = field(repr=False)
    metadata: FrameMetadata = field(default=FrameMetadata(), repr=False)
    has_mask: bool = field(default=True, repr=False)
    read_unlabelled: ArrayReader | None = field(default=None, repr=False)
    targets: Mapping[str, TrainingTarget] = field(default_factory=dict, repr=False)
    bands: BandSet | None = field(default=None, repr=False)

    @property
    def coverage(self) -> Literal["dense", "sparse", "absent"]:
        """The kind of mask. A sparse mask has both labelled pixels and pixels that are declared as unlabelled."""
        if not self.has_mask:
            return "absent"
        return "sparse" if self.read_unlabelled and self.pixel_counts[:VOID].any() else "dense"

    def get_unlabelled_pixels(self) -> np.ndarray:
        """Return the pixels that still need a label, as a bool array of shape (H, W)."""
        return self.read_unlabelled() if self.read_unlabelled else np.full(self.size, not self.has_mask)

    def mark_void_as_unlabelled(self) -> Frame:
        """Return this frame with all void pixels of its mask declared as unlabelled."""
        if not self.has_mask or not self.pixel_counts[VOID]:
            return self
        return replace(self, read_unlabelled=lambda: self.mask() == VOID)

    def to_rgb(self) -> Frame:
        """Return this frame with the RGB view of its bands as its image. An RGB frame is returned as it is."""
        if not (bands := self.bands):
            return self
        return self._replace_image(lambda: bands.render_view(self.image()), None)

    def select_bands(self, bands: BandSet | None) -> Frame:
        """Return this frame as a model of `bands` takes it. None means RGB.

        Raises:
            DataError: If the frame lacks one of those bands, or has it in another sample type.
        """
        indices = find_band_indices(self.bands, bands, self.name)
        if not bands:
            return self.to_rgb()
        if self.bands and self.bands.names == bands.names:
            return replace(self, bands=bands)
        return self._replace_image(lambda: self.image().take(indices, 2).astype(np.float32), bands)

    def _replace_image(self, image: ArrayReader, bands: BandSet | None) -> Frame:
        image_key = xxhash.xxh3_128_hexdigest(repr((self.image_key, self.bands, bands)).encode())
        return replace(self, image=image, image_key=image_key, bands=bands)

    @classmethod
    def from_image_reader(cls, name: str, image: ArrayReader, metadata: FrameMetadata | None = None) -> Frame:
        """Create a frame without a mask. `image` is called once, for its size and digest."""
        pixels = image()
        size, pixel_counts = pixels.shape[:2], np.zeros(256, np.int64)
        pixel_counts[VOID] = size[0] * size[1]
        return cls(
            name,
            image,
            mask=partial(np.full, size, VOID, np.uint8),
            size=size,
            image_key=hash_array(pixels),
            mask_key=f"absent {size}",
            pixel_counts=pixel_counts,
            metadata=metadata or FrameMetadata(),
            has_mask=False,
        )

    @classmethod
    def from_readers(cls, name: str, image: ArrayReader, mask: ArrayReader) -> Frame:
        """Create a labelled frame. Both readers are called once, and their arrays are not retained.

        Raises:
            DataError: If either reader fails, with a line for each, or if the sizes differ.
        """
        arrays, errors = [], []
        for read_array in (image, mask):
            try:
                arrays.append(read_array())
            except DataError as error:
                errors.append(str(error))
        if errors:
            raise DataError("\n".join(errors))
        pixels, indices = arrays
        if pixels.shape[:2] != indices.shape:
            raise DataError(
                f"{name} is {pixels.shape[0]}x{pixels.shape[1]} (height x width, after EXIF rotation) but its mask "
                f"is {'x'.join(map(str, indices.shape))}. Export the mask at the image's size."
            )
        return cls(
            name, image, mask, indices.shape, hash_array(pixels), hash_array(indices), count_values(indices)
        )

    def undistort(self, camera: Camera) -> Frame:
        """Return this raw frame with its image, mask and unlabelled pixels undistorted by `camera`.

        Raises:
            DataError: If the frame's size does not match the camera's.
        """
        camera.check_size(self.size, self.name)
        camera_key = repr(camera.get_config())

        def read_unlabelled() -> np.ndarray:
            return camera.undistort_mask(self.get_unlabelled_pixels().astype(np.uint8)) > 0

        return replace(
            self,
            image=lambda: camera.undistort_image(self.image()),
            mask=lambda: camera.undistort_mask(self.mask()),
            read_unlabelled=read_unlabelled if self.read_unlabelled else None,
            image_key=xxhash.xxh3_128_hexdigest((self.image_key + camera_key).encode()),
            mask_key=xxhash.xxh3_128_hexdigest((self.mask_key + camera_key).encode()),
            metadata=replace(self.metadata, camera=camera),
        )


def hash_array(array: np.ndarray) -> str:
    """Return a hex digest of an array's shape and bytes. Stored runs and models depend on it, so it must not change."""
    # SHA-256 would take half as long as decoding the image.
    digest = xxhash.xxh3_128(repr(array.shape).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Dataset:
    """A class set and the frames of each split. Create one with `load`, `synthetic` or `from_arrays`.

    Attributes:
        root: The directory that it was loaded from, if any.
        notes: Warnings that do not prevent training.
        camera: The camera with which its frames were undistorted, or None if they are raw.
        has_fallback_val: Whether "val" is held out of the training frames because the dataset has no such split.
        read_unlabelled_frames: Reads the training frames that have no mask. See `unlabelled_frames`.
        bands: The bands of its frames, with the normalization measured on "train", or None for 8-bit RGB.
    """

    classes: ClassSet
    splits: Mapping[str, Sequence[Frame]]
    root: Path | None = None
    notes: Sequence[str] = ()
    camera: Camera | None = None
    has_fallback_val: bool = False
    read_unlabelled_frames: Callable[[], Sequence[Frame]] = tuple
    bands: BandSet | None = None

    @cached_property
    def unlabelled_frames(self) -> Sequence[Frame]:
        """The training frames without a mask, except those that would leak val or test. Read on first access."""
        leakage_filter = LeakageFilter(self.splits, self.has_fallback_val)
        return [frame for frame in self.read_unlabelled_frames() if not leakage_filter.excludes_frame(frame)]

    @classmethod
    def from_arrays(
        cls,
        classes: ClassSet,
        *,
        bands: Sequence[str] | None = None,
        **splits: tuple[Sequence[np.ndarray], Sequence[np.ndarray]],
    ) -> Dataset:
        """Create a dataset in memory, as in `Dataset.from_arrays(classes, train=(images, masks))`.

        Args:
            classes: The classes that the masks index.
            bands: The names of the images' bands, if they are not uint8 RGB. Any numeric dtype is then valid.
            **splits: For `train`, `val` or `test`: uint8 RGB images, and masks of class indices with 255 for void.

        Raises:
            DataError: If an array has the wrong dtype, shape or values, or the counts differ.
            UsageError: If a split name is unknown.
        """

        band_set = None if bands is None else create_band_set(bands)

        def create_frame(name: str, image: np.ndarray, mask: np.ndarray) -> Frame:
            nonlocal band_set
            if band_set:
                band_set = _match_array(name, image, band_set)
            elif image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
                raise DataError(f"Image {name} is {image.dtype} {image.shape}, but must be uint8 (H, W, 3).")
            indices = mask.astype(np.uint8)
            read_image = partial(np.asarray, image, np.float32 if band_set else None)
            frame = Frame.from_readers(name, read_image, lambda: indices)
            if frame.pixel_counts[len(classes) : VOID].any() or not np.array_equal(indices, mask):
                invalid_values = np.setdiff1d(mask, [*range(len(classes)), VOID])
                raise DataError(
                    f"Mask {name} contains {invalid_values[0]}, but its values must be 0 to {len(classes) - 1}, "
                    "or 255 for void."
                )
            return frame

        frames = {}
        for split, (images, masks) in splits.items():
            if split not in SPLITS:
                raise UsageError(f"The split name is '{split}', but must be one of: {', '.join(SPLITS)}.")
            if len(images) != len(masks):
                raise DataError(
                    f"{split} has {len(images)} images but {len(masks)} masks. Pass one mask per image."
                )
            pairs = enumerate(zip(images, masks, strict=True))
            frames[split] = [create_frame(f"{split}_{index:04}", *pair) for index, pair in pairs]
        if not band_set or not any(frames.values()):
            return cls(classes, frames)
        measured_frames = frames.get("train") or next(filter(None, frames.values()))
        return cls(classes, frames).with_bands(
            measure_ranges(band_set, [frame.image for frame in measured_frames])
        )

    def with_bands(self, bands: BandSet) -> Dataset:
        """Return this dataset with `bands` recorded in it and in each frame. The images are unchanged."""

        def record_bands(frames: Sequence[Frame]) -> list[Frame]:
            return [replace(frame, bands=bands) for frame in frames]

        return replace(
            self,
            splits={split: record_bands(frames) for split, frames in self.splits.items()},
            read_unlabelled_frames=lambda: record_bands(self.read_unlabelled_frames()),
            bands=bands,
        )

    def frames(self, split: str) -> Sequence[Frame]:
        """Return the frames of `split`.

        Raises:
            UsageError: If that split is missing or empty.
        """
        if not self.splits.get(split):
            available = ", ".join(name for name, frames in self.splits.items() if frames) or "none"
            raise UsageError(
                f"{self.root or 'The dataset'} has no '{split}' frames. Its splits are: {available}."
            )
        return self.splits[split]

    def map_training_frames(self, transform: Callable[[Frame], Frame]) -> Dataset:
        """Return this dataset with `transform` applied to each frame of "train" and of a fallback "val"."""
        names = ("train", "val") if self.has_fallback_val else ("train",)
        changed = {name: list(map(transform, self.splits[name])) for name in names if name in self.splits}
        return replace(self, splits={**self.splits, **changed})

    def adapt_to_camera(self, camera: Camera | None, corrected: bool | None = None) -> Dataset:
        """Undistort the frames that need it for a model.

        Args:
            camera: The model's camera, if it has one.
            corrected: As for `resolve_undistortion`, whose errors this also raises.

        Returns:
            A dataset whose frames and masks have the geometry that the model expects.
        """

        def adapt_frame(frame: Frame) -> Frame:
            metadata = replace(frame.metadata, camera=frame.metadata.camera or self.camera)
            required_camera = resolve_undistortion(camera, metadata, frame.name, corrected)
            return frame.undistort(required_camera) if required_camera else frame

        return replace(
            self,
            splits={split: list(map(adapt_frame, frames)) for split, frames in self.splits.items()},
            camera=camera or self.camera,
            read_unlabelled_frames=lambda: list(map(adapt_frame, self.unlabelled_frames)),
        )

    def class_frequencies(self, split: str = "train") -> np.ndarray:
        """Return each class's fraction of the labelled pixels of `split`, shape (L,). Frames have equal weight."""
        fractions = sum(frame.pixel_counts / frame.pixel_counts.sum() for frame in self.frames(split))
        class_fractions = np.asarray(fractions)[: len(self.classes)]
        return class_fractions / max(class_fractions.sum(), np.finfo(float).tiny)

    def get_most_common_size(self, split: str = "train") -> tuple[int, int]:
        """Return the most common (height, width) among the frames of `split`."""
        return Counter(frame.size for frame in self.frames(split)).most_common(1)[0][0]

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write a dataset directory that `load` can read. Images are PNG files, or a TIFF file for each band.

        Args:
            folder: The output directory.
            overwrite: Whether to replace a dataset that `save` wrote there earlier.

        Raises:
            UsageError: If `folder` is this dataset's source, or contains files that may not be replaced.
        """
        if self.root and Path(folder).resolve() == self.root.resolve():
            raise UsageError(f"{folder} is this dataset's source directory. Save it to another directory.")
        names = "classes.csv", BANDS_FILE, *SPLITS, UNLABELLED_INDEX_FILE
        with open_output(folder, "Dataset.save", overwrite=overwrite) as output:
            output.check_exclusive(*names)
            with output.replace_atomically(*names) as staging_directory:
                self._write_files(staging_directory)

    def _write_files(self, root: Path) -> None:
        self.classes.write(root / "classes.csv")
        if self.bands:
            write_band_table(root, self.bands.names, [f"*_{index}.tif" for index in range(len(self.bands))])
        splits = {**self.splits, "train": [*self.splits.get("train", ()), *self.unlabelled_frames]}
        unlabelled_keys = []
        for split, frames in splits.items():
            metadata_by_stem: dict[str, FrameMetadata] = {}
            stems = make_unique_stems([Path(frame.name) for frame in frames])
            for frame, stem in zip(frames, stems, strict=True):
                metadata_by_stem[stem] = replace(frame.metadata, camera=self.camera)
                if self.bands:
                    write_band_image(root / split / "images" / stem, frame.image(), self.bands)
                else:
                    write_image(root / split / "images" / f"{stem}.png", frame.image())
                if frame.has_mask:
                    _write_frame_mask(root / split / "masks" / f"{stem}.png", frame, self.classes)
                else:
                    unlabelled_keys.append(get_index_key(root, root / split, stem))
            write_metadata_file(root / split, metadata_by_stem)
        if unlabelled_keys:
            write_unlabelled_index(root, unlabelled_keys)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(frames)} {split}" for split, frames in self.splits.items())
        bands = f"bands {self.bands}; " if self.bands else ""
        return f"Dataset({len(self.classes)} classes; {bands}{counts})"


def _match_array(name: str, image: np.ndarray, bands: BandSet) -> BandSet:
    """Return `bands` with the sample type of `image`, which must match any that they already have."""
    sample_types = (get_sample_type(image.dtype),) * len(bands)
    is_valid = image.shape[2:] == (len(bands),) and image.size and image.dtype.kind in "uif"
    if not is_valid or bands.sample_types not in ((), sample_types):
        raise DataError(
            f"Image {name} is {image.dtype} {image.shape}, but must be (H, W, {len(bands)}) for the bands {bands}, "
            "with the same numeric dtype as the other images."
        )
    return replace(bands, sample_types=sample_types)


def _write_frame_mask(path: Path, frame: Frame, classes: ClassSet) -> None:
    write_mask(path, frame.mask(), classes)
    if frame.read_unlabelled:
        record = encode_unlabelled_record(frame.read_unlabelled())
        write_ids(path, read_ids(path, classes), classes, chunks={UNLABELLED_CHUNK: record})
