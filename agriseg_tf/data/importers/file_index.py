"""An index of a source's files, which resolves the image that an annotation refers to."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import yaml

from agriseg_tf.data.importers.path_heuristics import (
    FileKind,
    PathContext,
    classify_directory,
    find_split_names,
    find_split_word,
    get_stem_aliases,
    parse_context,
    parse_split_name,
)
from agriseg_tf.errors import DataError
from agriseg_tf.io.input_tracker import InputTracker
from agriseg_tf.io.json_files import MAX_JSON_BYTES
from agriseg_tf.io.paths import get_normalized_stem
from agriseg_tf.io.text_files import read_bytes
from agriseg_tf.media.images import IMAGE_SUFFIXES

# Parsing a file takes about seven times its size in memory.
MAX_ANNOTATION_BYTES = MAX_JSON_BYTES
YAML_SUFFIXES = ".yaml", ".yml"
LIST_SUFFIXES = ".txt", ".lst", ".csv", ".tsv"
CLASSES_FILE = "classes.csv"

_MAX_YAML_BYTES = 16 << 20
_DATASET_CONFIG_KEY = re.compile(rb"""\b(names|classes|train|val|valid|test)["']?\s*:""")


class ImageMatch(NamedTuple):
    """A resolved image. `mismatches` has the parts of the annotation's reference that `path` does not contain."""

    path: Path
    mismatches: frozenset[str] = frozenset()


class FileIndex(InputTracker):
    """The files under `root` and under the other directories of a source. All paths are absolute.

    Args:
        root: The source directory.
        annotation_file: The only annotation file to read, if the source is a single file.
        image_directory, mask_directory: Where the images and masks are. By default, directory names decide.
        extra_directories: Directories outside `root` that a dataset config names.
        excluded_directories: Directories not to enter.

    Attributes:
        raster_files: Every file with an image suffix.
        images, masks: The raster files of each kind, according to their directories.
        json_errors: The parse error of each file that `documents` omits.
        config_splits: A cache of the images of each split of each dataset config.
        pair_lists: The files that were read as lists of image and mask pairs. They may also declare splits.
    """

    def __init__(
        self,
        root: Path,
        *,
        annotation_file: Path | None = None,
        image_directory: Path | None = None,
        mask_directory: Path | None = None,
        extra_directories: Sequence[Path] = (),
        excluded_directories: Iterable[Path] = (),
    ) -> None:
        self.root, self.annotation_file = root, annotation_file
        self.image_directory, self.mask_directory = image_directory, mask_directory
        roots = [root, *filter(None, (image_directory, mask_directory)), *extra_directories]
        super().__init__(roots, excluded_directories=excluded_directories)
        self._root_parts = sorted((directory.parts for directory in roots), key=len, reverse=True)
        self.raster_files = [path for path in self.files if path.suffix.lower() in IMAGE_SUFFIXES]
        self.json_errors: dict[Path, str] = {}
        self.config_splits: dict[Path, dict[str, set[Path]]] = {}
        self.pair_lists: set[Path] = set()

        parents = [path.parent for path in self.raster_files]
        directories = set(parents)
        self._split_directory_names = find_split_names(
            (ancestor.parent, ancestor.name)
            for ancestor in directories.union(*(directory.parents for directory in directories))
        )
        # A directory above all raster files, such as `weed-segmentation`, does not distinguish their kinds.
        common_depth = get_common_prefix_length([directory.parts for directory in directories])
        kinds = {directory: self._classify_directory(directory, common_depth) for directory in directories}
        file_kinds = list(zip(self.raster_files, map(kinds.get, parents), strict=True))
        self.images = [path for path, kind in file_kinds if kind in ("image", None)]
        self.masks = [path for path, kind in file_kinds if kind == "mask"]
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        self._images_by_context: dict[tuple[str, tuple[str, ...]], list[Path]] = defaultdict(list)
        for image in self.images:
            stem = get_normalized_stem(image)
            self._images_by_stem[stem].append(image)
            self._images_by_context[stem, self.get_context(image).subjects].append(image)
        directories = {directory for directory, kind in kinds.items() if kind in ("image", None)}
        self._image_contexts = set(map(self.get_directory_context, directories))
        self._image_ancestors = directories.union(*(directory.parents for directory in directories))
        self._image_subjects = {subject for context in self._image_contexts for subject in context.subjects}

    def _classify_directory(self, directory: Path, common_depth: int) -> FileKind | None:
        explicit: list[tuple[Path | None, FileKind]] = [
            (self.mask_directory, "mask"),
            (self.image_directory, "image"),
        ]
        enclosing = [
            (len(top.parts), kind) for top, kind in explicit if top and directory.is_relative_to(top)
        ]
        if enclosing:
            depth, explicit_kind = max(enclosing)
            # `predict` writes `STEM_alternatives/1.png`, which is not the mask of `1.jpg`.
            is_auxiliary = any(name.endswith("_alternatives") for name in directory.parts[depth:])
            return "auxiliary" if is_auxiliary else explicit_kind
        kind = classify_directory(directory.parts[common_depth:])
        return "auxiliary" if (self.mask_directory if kind == "mask" else self.image_directory) else kind

    def find_by_name(self, *names: str) -> list[Path]:
        """Return the files that have any of the lower-case `names`."""
        return [path for path in self.files if path.name.lower() in names]

    def list_annotation_files(self, *suffixes: str) -> list[Path]:
        """Return the candidate annotation files that have any of the lower-case `suffixes`."""
        candidates = [self.annotation_file] if self.annotation_file else self.files
        return [path for path in candidates if path.suffix.lower() in suffixes]

    @cached_property
    def documents(self) -> dict[Path, Any]:
        """The content of each JSON file. An embedded image is replaced by True, to bound memory."""
        documents = {}
        # Older versions of Label Studio name each file in target storage by its id, without a suffix.
        numbered_files = [path for path in self.list_annotation_files("") if path.name.isdecimal()]
        for path in (*self.list_annotation_files(".json"), *numbered_files):
            try:
                content = documents[path] = json.loads(read_bytes(path, MAX_ANNOTATION_BYTES))
            except DataError:
                raise
            except (ValueError, RecursionError) as error:
                if path.suffix:
                    self.json_errors[path] = str(error)
                continue
            if isinstance(content, dict) and content.get("imageData"):
                content["imageData"] = True
        return documents

    def find_documents(self, *keys: str) -> dict[Path, dict[str, Any]]:
        """Return the JSON objects in `documents` that have all of `keys`."""
        return {
            path: content
            for path, content in self.documents.items()
            if isinstance(content, dict) and all(key in content for key in keys)
        }

    @cached_property
    def dataset_configs(self) -> dict[Path, dict[str, Any]]:
        """The content of each YAML file that describes a dataset."""
        paths = self.list_annotation_files(*YAML_SUFFIXES)
        return {path: config for path in paths if (config := read_dataset_config(path))}

    def get_directory_names(self, path: Path) -> tuple[str, ...]:
        """Return the names of the directories between `path` and the innermost root above it."""
        parts = path.parts
        root_parts = next((root for root in self._root_parts if parts[: len(root)] == root), parts)
        return parts[len(root_parts) : -1]

    def contains_path(self, path: Path) -> bool:
        """Return whether `path` is at or below one of the roots."""
        return any(path.parts[: len(root)] == root for root in self._root_parts)

    def get_context(self, path: Path) -> PathContext:
        """Return the context of the file at `path`."""
        return parse_context(self.get_directory_names(path), self._split_directory_names)

    def get_directory_context(self, directory: Path) -> PathContext:
        """Return the context of the files in `directory`."""
        return self.get_context(directory / "_")

    def get_path_split(self, path: Path) -> str | None:
        """Return the split that the directories above `path` name, including the root's name, or None."""
        parts, source_parts = path.parts, self.root.parts
        root_parts = parts[: -1 - len(self.get_directory_names(path))]
        is_in_source = parts[: len(source_parts)] == source_parts
        root_names = (root_parts[len(source_parts) - 1 :] if is_in_source else ()) or root_parts[-2:]
        return self.get_context(path).split or parse_context(root_names).split

    def get_file_split(self, path: Path) -> str | None:
        """Return the split that the name of a list or JSON file denotes, as in `val.txt`, or None."""
        is_split_name = path.stem in self._split_file_stems
        return parse_split_name(path.stem) or (find_split_word(path.stem) if is_split_name else None)

    def contains_images(self, directory: Path) -> bool:
        """Return whether there are images at any depth in `directory`."""
        return directory in self._image_ancestors

    def is_image_stem(self, stem: str) -> bool:
        """Return whether `stem` is an image's stem or an alias of one."""
        return stem in self._images_by_stem or stem in self._images_by_alias

    def find_image(self, name: str, directory: Path, split: str | None = None) -> ImageMatch | None:
        """Resolve an image reference: by its exact path, or else by its stem and a compatible context.

        Args:
            name: A stem, a file name or a path, which may be from another computer.
            directory: The directory of the file that contains the reference.
            split: The split that the referring file declares, if any.

        Returns:
            The best match, or None. An image of another subject or split never matches.

        Raises:
            DataError: If two images match equally well.
        """
        reference = PureWindowsPath(unicodedata.normalize("NFC", name))
        has_suffix = reference.suffix.lower() in IMAGE_SUFFIXES
        if has_suffix and not (self.image_directory and any(self.get_directory_context(directory))):
            exact_path = os.path.normpath((self.image_directory or directory) / reference.as_posix())
            # `Path.is_file` raises for a name that is too long for the file system.
            if os.path.isfile(exact_path):  # noqa: PTH113
                return ImageMatch(Path(exact_path))
        stem = reference.stem if has_suffix else reference.name
        names = list(self.get_directory_names(directory / "_"))
        for part in reference.parts[bool(reference.anchor) : -1]:
            names = names[:-1] if part == ".." else [*names, part]
        expected = parse_context(tuple(names), self._split_directory_names)

        same_stem = self._images_by_stem.get(stem) or (
            [] if has_suffix else self._images_by_alias.get(stem, [])
        )
        # Hundreds of directories may contain the same stem, so try those with the same subjects first.
        known_subjects = tuple(subject for subject in expected.subjects if subject in self._image_subjects)
        for candidates in (self._images_by_context.get((stem, known_subjects), []), same_stem):
            ranks = (
                self._rank_candidate(image, expected, reference, split, directory) for image in candidates
            )
            if ranked := sorted(filter(None, ranks)):
                break
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            raise DataError(
                f"The image reference '{name}' in {directory} matches both {ranked[0][1].path} and "
                f"{ranked[1][1].path}. Rename one, or pass the image directory as `images`."
            )
        return ranked[0][1] if ranked else None

    def _rank_candidate(
        self,
        image: Path,
        expected: PathContext,
        reference: PureWindowsPath,
        split: str | None,
        directory: Path,
    ) -> tuple[tuple[int, ...], ImageMatch] | None:
        """Return the sort key and the match, or None if the context of `image` contradicts `expected`."""
        context = self.get_context(image)
        missing, extra = context.find_missing_subjects(expected), expected.find_missing_subjects(context)
        has_other_subject = bool(extra & context.certain_subjects)
        if missing & self._image_subjects or (missing & expected.certain_subjects and has_other_subject):
            return None
        mismatches = missing | (({reference.suffix.lower()} & IMAGE_SUFFIXES) - {image.suffix.lower()})
        if (split := expected.split or split) and context.split not in (split, None):
            # A file named after a split may refer to another split's directory if its split has no directory.
            if expected.split or any(other.split == split for other in self._image_contexts):
                return None
            mismatches.add(split)
        elif expected.split and not context.split:
            mismatches.add(expected.split)
        common_depth = get_common_prefix_length([image.parts[:-1], directory.parts])
        # `agriseg label` copies each image into `images/`, and leaves the original in the parent directory.
        is_outside_image_directory = (
            not has_other_subject and classify_directory(self.get_directory_names(image)[-1:]) != "image"
        )
        sort_key = (
            len(mismatches),
            context.split != split,
            has_other_subject,
            bool(extra),
            -common_depth,
            is_outside_image_directory,
        )
        return sort_key, ImageMatch(image, frozenset(mismatches))

    @cached_property
    def _images_by_alias(self) -> dict[str, list[Path]]:
        images_by_alias: dict[str, list[Path]] = defaultdict(list)
        for stem, images in self._images_by_stem.items():
            for alias in get_stem_aliases(stem):
                images_by_alias[alias] += images
        return images_by_alias

    @cached_property
    def _split_file_stems(self) -> frozenset[str]:
        return find_split_names(
            ((path.parent, path.suffix), path.stem)
            for path in self.files
            if path.suffix.lower() in (*LIST_SUFFIXES, ".json") and not self.is_image_stem(path.stem)
        )


def read_dataset_config(path: Path) -> dict[str, Any] | None:
    """Read a YAML file that may describe a dataset.

    Returns:
        Its content, or None if it is not a dataset config.

    Raises:
        DataError: If the file has a dataset config's keys but is not valid YAML.
    """
    if not _DATASET_CONFIG_KEY.search(content := read_bytes(path, _MAX_YAML_BYTES)):
        return None
    try:
        # This loader builds only strings, lists and dicts, so a class named `no` or `01` keeps its name.
        config = yaml.load(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} cannot be read as YAML: {error}") from error
    # LightlyTrain's command line takes the same keys under `data`.
    nested_config = config.get("data") if isinstance(config, dict) else None
    return next((candidate for candidate in (nested_config, config) if isinstance(candidate, dict)), None)


def get_common_prefix_length(sequences: Sequence[Any]) -> int:
    """Return the number of leading elements that all of `sequences` have in common."""
    return len(os.path.commonprefix(sequences))  # noqa: RUF071 (compares elements, not path characters)
