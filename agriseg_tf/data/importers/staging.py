"""Decode and validate each item of a source, and write its image and mask to a staging directory."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data.dataset import hash_array
from agriseg_tf.data.frame_metadata import FrameMetadata
from agriseg_tf.data.importers.annotations import AnnotatedImage, ClassRaster
from agriseg_tf.data.importers.rasterization import ImageSize, rasterize_shapes
from agriseg_tf.data.masks import apply_lookup_table, encode_mask, read_ids, write_ids
from agriseg_tf.data.sparse_masks import UNLABELLED_CHUNK, encode_unlabelled_record, read_unlabelled_pixels
from agriseg_tf.data.unlabelled_index import LABELLING_DIRECTORY
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.media.images import open_oriented_image, read_image


@dataclass(eq=False)
class StagedImage:
    """The result of staging one item.

    Attributes:
        image_path, mask_path: The staged files, or None if the item was skipped or has an `error`.
        image_key, mask_key: Hashes of the decoded arrays.
        has_labels: Whether any pixel is not void.
        error: Why the item aborts the import, if it does.
        skipped: The (reason, description) of everything in the item that was skipped.
    """

    item: AnnotatedImage
    image_path: Path | None = None
    mask_path: Path | None = None
    image_key: str = ""
    mask_key: str = ""
    has_labels: bool = False
    metadata: FrameMetadata = field(default_factory=FrameMetadata)
    error: str | None = None
    skipped: list[tuple[str, str]] = field(default_factory=list)


def stage_item(
    item: AnnotatedImage, path_prefix: Path, classes: ClassSet, class_indices: Mapping[str | None, int]
) -> StagedImage:
    """Copy an item's image byte for byte, and write its mask.

    Args:
        item: A paired item.
        path_prefix: The start of both output paths.
        classes: The dataset's classes.
        class_indices: The index in `classes` of each source class name, with the key None for uncovered pixels.

    Returns:
        The staged files, or the reason why there are none.

    Raises:
        UsageError: If pixels are uncovered and `class_indices` has no key None.
    """
    staged = StagedImage(item)
    try:
        content = item.read_embedded_image() if item.read_embedded_image else item.image_path.read_bytes()
        image_file = io.BytesIO(content) if item.read_embedded_image else item.image_path
        image = (
            item.read_bands()
            if item.read_bands
            else read_image(image_file, lambda *entry: staged.skipped.append(entry))
        )
    except (DataError, OSError) as error:
        cause = (
            f"{item.image_path}: its embedded image is corrupt." if item.read_embedded_image else str(error)
        )
        staged.skipped.append(("images that cannot be read", cause))
        return staged
    try:
        mask = _build_mask(staged, image.shape[:2], class_indices)
    except DataError as error:
        staged.error = str(error)
        return staged
    staged.has_labels = bool(mask.min() != VOID)
    if item.split == "test" and item.read_raster and not staged.has_labels:
        staged.skipped.append(("test images whose labels are withheld", str(item.image_path)))
        return staged

    suffix = item.image_path.suffix
    if item.read_embedded_image:
        with open_oriented_image(io.BytesIO(content)) as embedded:
            suffix = ".jpg" if embedded.format in ("JPEG", "MPO") else f".{embedded.format}".lower()
    staged.image_path, staged.mask_path = (
        Path(f"{path_prefix}-image{suffix}"),
        Path(f"{path_prefix}-mask.png"),
    )
    staged.image_path.write_bytes(content)
    staged.mask_path.write_bytes(encode_mask(mask, classes))
    if item.read_raster and mask.max() == VOID:
        _copy_unlabelled_record(item.annotation_path, staged.mask_path, mask, classes)
    staged.image_key, staged.mask_key = hash_array(image), hash_array(mask)
    return staged


def compute_uncovered_fraction(raster: ClassRaster) -> float:
    """Return the fraction of the pixels of `raster` that no shape covers."""
    is_uncovered = np.array([name is None for name in raster.names], np.uint8)
    return np.count_nonzero(apply_lookup_table(is_uncovered, raster.codes)) / raster.codes.size


def _copy_unlabelled_record(source_path: Path, mask_path: Path, mask: np.ndarray, classes: ClassSet) -> None:
    """Keep the labelling page's record of which void pixels are only unlabelled."""
    # The mask is in DATA/masks or DATA/SPLIT/masks.
    roots = (root for root in source_path.parents[1:3] if (root / LABELLING_DIRECTORY).is_dir())
    root = next(roots, None)
    # Few masks have a record, and a search of the bytes is much faster than parsing the file again.
    if root is None and UNLABELLED_CHUNK not in source_path.read_bytes():
        return
    unlabelled = read_unlabelled_pixels(root or source_path.parent.parent, source_path, mask)
    if unlabelled.any():
        chunks = {UNLABELLED_CHUNK: encode_unlabelled_record(unlabelled)}
        write_ids(mask_path, read_ids(mask_path, classes), classes, durable=False, chunks=chunks)


def _build_mask(staged: StagedImage, size: ImageSize, class_indices: Mapping[str | None, int]) -> np.ndarray:
    item = staged.item
    raster = item.read_raster() if item.read_raster else None
    sizes = [raster.codes.shape] if raster else item.sizes or [size]
    if size not in sizes:
        advice = (
            "The tool may have ignored the image's EXIF orientation. Apply the rotation to the image, check the "
            "annotation in the tool, and export again."
            if sizes[0] == size[::-1]
            else "Use the image that was annotated."
        )
        raise DataError(
            f"{item.image_path} is {size[0]}x{size[1]} (height x width, after EXIF rotation), but "
            f"{item.annotation_path} annotates {sizes[0][0]}x{sizes[0][1]}. {advice}"
        )
    if raster is None:
        raster = _rasterize_item(staged, size, is_uncovered_void=class_indices.get(None, VOID) == VOID)
    if None not in class_indices and (fraction := compute_uncovered_fraction(raster)):
        raise UsageError(
            f"The shapes leave {max(fraction, 0.001):.1%} of {item.image_path} uncovered, and the format does not "
            'define the class of those pixels. Pass `unlabelled="void"` to ignore them, or a class name, as in '
            '`unlabelled="background"`, if every object was annotated.'
        )
    lookup_table = np.array([class_indices.get(name, VOID) for name in raster.names], np.uint8)
    return apply_lookup_table(lookup_table, raster.codes)


def _rasterize_item(staged: StagedImage, size: ImageSize, *, is_uncovered_void: bool) -> ClassRaster:
    item = staged.item
    raster = rasterize_shapes(item.shapes, size, has_z_order=item.has_z_order)
    if raster.invalid_shapes and not is_uncovered_void:
        raise DataError(
            f"{item.annotation_path} has a shape of class '{raster.invalid_shapes[0].class_name}' on "
            f"{item.image_path} whose geometry is invalid, so its pixels would get the `unlabelled` class. "
            "Fix or delete the shape."
        )
    for reason, shapes in (
        ("shapes with no area in the image", raster.empty_shapes),
        ("shapes with invalid geometry", raster.invalid_shapes),
        ("boxes, which became void", [shape for shape in raster.shapes if shape.is_box]),
    ):
        staged.skipped += [(reason, f"'{shape.class_name}' in {item.image_path}") for shape in shapes]
    return ClassRaster(
        raster.codes, [None, *("void" if shape.is_box else shape.class_name for shape in raster.shapes)]
    )
