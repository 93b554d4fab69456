"""`import_dataset`: parse a source, stage its frames in a temporary directory, then commit them to the dataset."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from agriseg_tf.classes import ClassSet
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.data.bands import BANDS_FILE, write_band_table
from agriseg_tf.data.dataset import Dataset
from agriseg_tf.data.frame_metadata import CAMERA_FILE, METADATA_FILE, get_median_ground_resolution
from agriseg_tf.data.importers.annotations import (
    MISSING_IMAGE,
    AnnotatedImage,
    ParsedDataset,
    normalize_class_name,
)
from agriseg_tf.data.importers.archive import get_absolute_path, index_source
from agriseg_tf.data.importers.class_merging import merge_classes
from agriseg_tf.data.importers.dataset_writer import move_staged_files
from agriseg_tf.data.importers.file_index import CLASSES_FILE, YAML_SUFFIXES, FileIndex
from agriseg_tf.data.importers.formats import parse_source
from agriseg_tf.data.importers.label_maps import read_label_map
from agriseg_tf.data.importers.metadata_recovery import recover_frame_metadata
from agriseg_tf.data.importers.raster_tiles import (
    RASTER_FORMAT,
    cut_raster,
    find_raster_source,
    select_raster_bands,
)
from agriseg_tf.data.importers.split_assignment import (
    BY_RECORDING,
    assign_splits,
    drop_duplicates,
    resolve_source_splits,
)
from agriseg_tf.data.importers.staging import StagedImage, compute_uncovered_fraction, stage_item
from agriseg_tf.data.loader import load
from agriseg_tf.data.splits import HELD_OUT_FILE, SPLITS
from agriseg_tf.data.unlabelled_index import LABELLING_DIRECTORY, UNLABELLED_INDEX_FILE
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.atomic_write import open_temporary_directory
from agriseg_tf.io.input_tracker import format_truncated_list
from agriseg_tf.io.output_directory import OutputDirectory, open_output
from agriseg_tf.io.paths import PathLike, get_natural_sort_key
from agriseg_tf.io.text_files import write_text
from agriseg_tf.mapping import MappingLike, read_mapping
from agriseg_tf.media.band_files import read_band_image
from agriseg_tf.media.raster import open_raster

SKIPPED_FILE = "skipped.txt"

# Within the range of the zoom augmentation.
_MAX_RESOLUTION_RATIO = 1.5

# The class list is removed first and written last, so that a partial dataset never loads.
_METADATA_FILES = CLASSES_FILE, METADATA_FILE, CAMERA_FILE, SKIPPED_FILE
# If any of these remained beside a new dataset, it would be read as part of it.
_DATASET_ENTRIES = *SPLITS, "images", "masks", LABELLING_DIRECTORY, UNLABELLED_INDEX_FILE, BANDS_FILE


@dataclass(frozen=True)
class ImportResult:
    """The result of `import_dataset`.

    Attributes:
        format: The source's format, as a key of `FORMATS`, or "geotiff".
        classes: The dataset's classes.
        frames: The number of frames added to each split.
        skipped: A description of each skipped input, by reason.
        notes: Warnings.
    """

    format: str
    classes: ClassSet
    frames: dict[str, int]
    skipped: dict[str, list[str]]
    notes: list[str]

    def describe_skipped(self, limit: int | None = None) -> list[str]:
        """Return lines that count the skipped inputs by reason, and list up to `limit` for each reason."""
        lines = []
        for reason, descriptions in self.skipped.items():
            counts = list(Counter(descriptions).items())
            lines.append(f"Skipped {reason}: {len(descriptions)}")
            lines += [
                f"  {text} ({count} times)" if count > 1 else f"  {text}" for text, count in counts[:limit]
            ]
            if limit is not None and len(counts) > limit:
                lines.append(f"  and {len(counts) - limit} more, listed in {SKIPPED_FILE}")
        return lines


def import_dataset(
    source: PathLike,
    output: PathLike,
    *,
    format: str | None = None,
    unlabelled: str | None = None,
    classes: PathLike | None = None,
    mapping: MappingLike | None = None,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    split: str | None = None,
    frames: PathLike | None = None,
    raw: bool = False,
    fill_boxes: bool = False,
    tile_size: int | None = None,
    class_property: str | None = None,
    append: bool = False,
    overwrite: bool = False,
) -> ImportResult:
    """Convert an annotation tool's export into a dataset directory. The source is not modified.

    Args:
        source: A directory, a zip archive or one annotation file. Or a GeoTIFF, which is cut into tiles.
        output: The dataset directory.
        format: A key of `FORMATS`. By default it is detected.
        unlabelled: "void", or the class of the pixels that no shape covers.
        classes: A class list. It names the values in masks and YOLO files, and may declare roles.
        mapping: The target class of each source class to rename or merge, as a dict or a CSV file.
        images, masks: The image and mask directories, if their names do not identify them. For a GeoTIFF,
            `masks` is its mask file or its GeoJSON polygons.
        split: "train", "val" or "test" for all frames, or "by-recording". By default the source's splits apply.
        frames: The output directory of `agriseg frames`, if a tool has removed the images' metadata.
        raw: Declares instead that such images are not undistorted.
        fill_boxes: Labels every pixel of a box with its class. By default boxes become void.
        tile_size: The side of a GeoTIFF's tiles in pixels. By default 512, or less for a small raster.
        class_property: The GeoJSON property that holds each polygon's class. By default it is detected.
        append: Adds to the dataset in `output`. Its frames keep their splits.
        overwrite: Replaces the result of an earlier import in `output`.

    Returns:
        The classes, the frame counts, the skipped inputs and warnings.

    Raises:
        UsageError: If the arguments conflict, or shapes leave pixels uncovered and `unlabelled` is None.
        DataError: If annotations are invalid or do not match their images or class list. Nothing is written.
    """
    source, output = Path(source), Path(output)
    _validate_options(source, output, split, frames, append, overwrite)
    class_mapping, user_classes = read_mapping(mapping), read_label_map(Path(classes)) if classes else None
    raster_source, raster_notes = find_raster_source(source, images, masks), list[str]()
    if not raster_source and (tile_size is not None or class_property):
        raise UsageError(f"`tile_size` and `class_property` apply to a GeoTIFF, but {source} is not one.")
    with ExitStack() as stack:
        output_directory = stack.enter_context(open_output(output, "import", overwrite=overwrite))
        replaced_names = _check_output(output_directory, append)
        existing = load(output, record=False) if append else None
        existing_classes = existing.classes if existing else None
        staging_directory = stack.enter_context(open_temporary_directory(get_absolute_path(output)))
        extraction_directory = staging_directory / "unzipped"

        def restore_source_paths(message: object) -> str:
            return str(message).replace(str(extraction_directory), str(source))

        bands = select_raster_bands(raster_source.image, existing) if raster_source else None
        if existing and existing.bands and not bands:
            raise UsageError(
                f"{output} has a {BANDS_FILE}, so only a GeoTIFF with those bands can be added to it."
            )
        try:
            if raster_source:
                _check_ground_resolution(raster_source.image, existing)
                user_classes = cut_raster(
                    raster_source,
                    extraction_directory,
                    raster_notes,
                    bands=bands,
                    classes=user_classes,
                    unlabelled=unlabelled,
                    split=split,
                    tile_size=tile_size,
                    class_property=class_property,
                )
                # The tiles already reflect these options.
                format, unlabelled, split = RASTER_FORMAT, None, split if split in SPLITS else None
                index = index_source(extraction_directory, output, extraction_directory, None, None)
                _, parsed = parse_source(index, "folders", user_classes, source)
                parsed.notes += raster_notes
                for item in parsed.items:
                    item.read_bands = (
                        partial(read_band_image, {"": item.image_path}, bands) if bands else None
                    )
            else:
                index = index_source(source, output, extraction_directory, images, masks)
                format, parsed = parse_source(index, format, user_classes, source)
            if not parsed.items:
                _raise_no_labelled_images(index)
            if overwrite:
                _raise_if_source_inside_output(parsed, output, staging_directory)
            unlabelled = _apply_options(parsed, index, unlabelled, fill_boxes)
            resolve_source_splits(index, parsed.items, split)
            class_set, class_indices = merge_classes(parsed, class_mapping, unlabelled, existing_classes)
            staged = _stage_items(parsed, index, staging_directory, class_set, class_indices)
            staged = drop_duplicates(staged, existing, index)
            recover_frame_metadata(
                staged, index, existing, Path(frames) if frames else None, raw, parsed.notes
            )
            splits = assign_splits(staged, existing, split, index, parsed.notes)
        except (DataError, UsageError) as error:
            raise type(error)(restore_source_paths(error)) from None

        if existing_classes and (new_names := class_set.names[len(existing_classes) :]):
            parsed.notes.append(f"New classes, which no earlier mask contains: {', '.join(new_names)}.")
        skipped, unused_warnings = _collect_skipped(index)
        counts = Counter(splits.values())
        result = ImportResult(
            format,
            class_set,
            {name: counts[name] for name in SPLITS if counts[name]},
            {
                reason: list(map(restore_source_paths, descriptions))
                for reason, descriptions in skipped.items()
            },
            list(map(restore_source_paths, parsed.notes + unused_warnings)),
        )
        updated_names = (*_METADATA_FILES, HELD_OUT_FILE) if append else ()
        with (
            output_directory.replace_atomically(*replaced_names) as transaction_directory,
            output_directory.update_in_place(*updated_names),
        ):
            root = output if append else transaction_directory
            if not existing_classes or class_set.entries != existing_classes.entries:
                class_set.write(root / CLASSES_FILE)
            if bands and not existing:
                write_band_table(root, bands.names, bands.patterns)
            move_staged_files(transaction_directory, root, splits, index, existing)
            if result.skipped:
                log_path = root / SKIPPED_FILE
                log = log_path.read_text(encoding="utf-8", errors="replace") if log_path.exists() else ""
                write_text(log_path, log + "\n".join([f"From {source}", *result.describe_skipped(), ""]))
        return result


def _validate_options(
    source: Path, output: Path, split: str | None, frames: PathLike | None, append: bool, overwrite: bool
) -> None:
    if append and overwrite:
        raise UsageError(
            "Pass `append=True` to add to the dataset or `overwrite=True` to replace it, not both."
        )
    if split not in (None, *SPLITS, BY_RECORDING):
        raise UsageError(f"`split` is '{split}', but must be one of: {', '.join(SPLITS)}, {BY_RECORDING}.")
    if frames and not Path(frames, METADATA_FILE).is_file():
        raise UsageError(
            f"`frames` is {frames}, which has no {METADATA_FILE}. Pass the output directory of `agriseg frames`."
        )
    if not source.exists():
        raise DataError(
            f"{source} does not exist. Pass the directory, zip archive or annotation file to import."
        )
    inner, outer = sorted([source.resolve(), output.resolve()], key=lambda path: -len(path.parts))
    if inner.is_relative_to(outer):
        raise UsageError(
            f"One of {source} and {output} is inside the other. Choose another output directory."
        )


def _check_ground_resolution(path: Path, existing: Dataset | None) -> None:
    """Raise `DataError` if the raster `path` has another resolution than the tiles that it would join."""
    frames = [frame for frames in existing.splits.values() for frame in frames] if existing else []
    if expected := get_median_ground_resolution(frame.metadata for frame in frames):
        with open_raster(path) as raster:
            resolution = raster.ground_resolution or expected
        if max(resolution / expected, expected / resolution) > _MAX_RESOLUTION_RATIO:
            raise DataError(
                f"{path} has {resolution:g} m per pixel, but the dataset has {expected:g}, and a model has one ground "
                "resolution. Resample the raster, or import it into another dataset."
            )


def _check_output(output: OutputDirectory, append: bool) -> list[str]:
    """Return the names that the import replaces, or raise `UsageError` if it may not write to `output`."""
    is_dataset = (output.path / CLASSES_FILE).exists()
    if append:
        if not is_dataset:
            raise UsageError(f"{output.path} is not a dataset: it has no {CLASSES_FILE}. Omit `append=True`.")
        return []
    names = [*_METADATA_FILES, *_DATASET_ENTRIES]
    if output.owns_file(HELD_OUT_FILE):
        names.append(HELD_OUT_FILE)
    advice = "Pass `append=True` to add to it" if is_dataset else "Choose another output directory"
    output.check_exclusive(*names, advice=advice)
    return names


def _raise_if_source_inside_output(parsed: ParsedDataset, output: Path, staging_directory: Path) -> None:
    resolved_output = output.resolve()
    for item in parsed.items:
        image = item.image_path
        if image.resolve().is_relative_to(resolved_output) and not image.is_relative_to(staging_directory):
            raise UsageError(
                f"{image} is inside {output}, which would be replaced. Choose another output directory."
            )


def _apply_options(
    parsed: ParsedDataset, index: FileIndex, unlabelled: str | None, fill_boxes: bool
) -> str | None:
    """Apply `fill_boxes` and `unlabelled`. Returns the normalized `unlabelled`, or None if it has no effect."""
    for item in parsed.items if fill_boxes else ():
        item.shapes = [shape._replace(is_box=False) for shape in item.shapes]
    if unlabelled is not None and not (unlabelled := normalize_class_name(unlabelled)):
        raise UsageError("`unlabelled` is empty, but must be 'void' or a class name.")
    is_class = bool(unlabelled and unlabelled.lower() != "void")
    if is_class and parsed.omits_empty_annotations:
        # A directory without any annotation was not labelled, or its labels are withheld.
        annotated = {(item.image_path.parent, index.get_path_split(item.image_path)) for item in parsed.items}
        for image in sorted(set(index.images).intersection(index.list_unused())):
            if any((directory, index.get_path_split(image)) in annotated for directory in image.parents):
                parsed.items.append(AnnotatedImage(image, image_path=image))
                index.mark_used(image)
    if empty_names := [
        item.image_path.name for item in parsed.items if not item.read_raster and not item.shapes
    ]:
        parsed.notes.append(
            f"There are no shapes on {format_truncated_list(empty_names, 5)}, so every pixel there is "
            f"'{unlabelled or parsed.uncovered_name}'."
        )
    if parsed.background_name and not unlabelled and all(item.read_raster for item in parsed.items):
        parsed.notes.append(
            f"The annotation tool labels uncovered pixels '{parsed.background_name}', which became a class. "
            'If those pixels were not labelled, import again with `unlabelled="void"`.'
        )
    # Staging reports every unreadable mask.
    with suppress(DataError):
        has_uncovered = (
            not item.read_raster or compute_uncovered_fraction(item.read_raster()) for item in parsed.items
        )
        if is_class and not parsed.background_name and not any(has_uncovered):
            parsed.notes.append("The masks define every pixel, so `unlabelled` has no effect.")
            return None
    return unlabelled


def _stage_items(
    parsed: ParsedDataset,
    index: FileIndex,
    directory: Path,
    classes: ClassSet,
    class_indices: Mapping[str | None, int],
) -> list[StagedImage]:
    """Stage all items in natural path order. Raises `DataError` with every error, if any item has one."""
    items = sorted(
        parsed.items, key=lambda item: [get_natural_sort_key(part) for part in item.image_path.parts]
    )
    results = map_in_threads(
        lambda position: stage_item(items[position], directory / str(position), classes, class_indices),
        range(len(items)),
    )
    frames = list(tqdm(results, "Importing", len(items), leave=False, delay=1, disable=None))
    if errors := [frame.error for frame in frames if frame.error]:
        raise DataError("Nothing was imported, because of these errors:\n  " + "\n  ".join(errors))
    for frame in frames:
        for reason, description in frame.skipped:
            index.mark_skipped(reason, description)
    frames = [frame for frame in frames if frame.image_path]
    if not any(frame.has_labels for frame in frames):
        _raise_no_labelled_images(index)
    return frames


def _collect_skipped(index: FileIndex) -> tuple[dict[str, list[str]], list[str]]:
    """Return the skipped inputs by reason, and a warning for each directory with unused files."""
    if unused_images := set(index.images).intersection(index.list_unused()):
        used_directories = {image.parent for image in index.images if image not in unused_images}
        for image in index.images:
            if image in unused_images and image.parent in used_directories:
                index.mark_skipped("images with no annotation", image)
    skipped = dict(index.skipped)
    index.skipped.clear()
    # The files beside a single annotation file are not inputs.
    if index.annotation_file and index.annotation_file.suffix.lower() not in YAML_SUFFIXES:
        return skipped, []
    return skipped, index.format_warnings()


def _raise_no_labelled_images(index: FileIndex) -> NoReturn:
    message = f"{index.annotation_file or index.root} contains no image with a labelled pixel."
    if MISSING_IMAGE in index.skipped:
        message += " Export it with its images, or pass their directory as `images`."
    for reason, descriptions in index.skipped.items():
        message += "".join(f"\n  Skipped {reason}: {description}" for description in descriptions[:5])
    raise DataError(message)
