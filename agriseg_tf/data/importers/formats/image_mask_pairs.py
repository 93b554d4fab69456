"""Image and mask files that are paired by a list, by their directories or by their names."""

import string
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from agriseg_tf.data.importers.annotations import AnnotatedImage, ParsedDataset, SourceClass, pair_with_images
from agriseg_tf.data.importers.file_index import FileIndex, get_common_prefix_length
from agriseg_tf.data.importers.mask_files import parse_mask_dataset
from agriseg_tf.data.importers.pair_lists import read_listed_pairs
from agriseg_tf.data.importers.path_heuristics import (
    INVISIBLE_BAND_WORDS,
    VISIBLE_BAND_WORDS,
    classify_generic_stem,
    list_stem_prefixes,
    parse_mask_variant,
    split_words,
    strip_mask_affixes,
)
from agriseg_tf.errors import DataError
from agriseg_tf.io.input_tracker import make_unique_stems
from agriseg_tf.io.paths import get_normalized_stem

_VARIANT_PREFERENCE = "ids", "color", "auxiliary"


def detect_format(index: FileIndex) -> bool:
    """Return whether any mask can be paired with an image."""
    return any(
        item.image_path.name or _is_image_name(index, item.image_names[0]) for item in _list_items(index)
    )


def detect_roboflow(index: FileIndex) -> bool:
    """Return whether the source has image and mask pairs, and Roboflow's class list."""
    return bool(index.find_by_name("_classes.csv")) and detect_format(index)


def parse_dataset(index: FileIndex, classes: list[SourceClass] | None = None) -> ParsedDataset:
    """Pair the masks with their images. `classes` replaces the source's label maps."""
    items = pair_with_images(index, _list_items(index), check_conflicts=False)
    index.mark_used(*index.pair_lists)
    return parse_mask_dataset(index, items, classes)


def _list_items(index: FileIndex) -> list[AnnotatedImage]:
    """Return an item for each mask. Listed pairs come first, then sample directories, then matching names."""
    items = read_listed_pairs(index)
    if index.mask_directory:
        items = [item for item in items if item.annotation_path.is_relative_to(index.mask_directory)]
    paired_files = {path for item in items for path in (item.annotation_path, item.image_path)}
    paired_stems = {get_normalized_stem(item.image_path) for item in items}
    for item in (*_pair_within_directories(index), *_pair_prefixed_predictions(index)):
        if paired_files.isdisjoint((item.annotation_path, item.image_path)):
            items.append(item)
            paired_files.add(item.annotation_path)
    for mask, name in _derive_image_names(index).items():
        if mask in paired_files:
            continue
        # A list overrides any other mask that is named after one of its images.
        match = index.find_image(name, mask.parent) if name in paired_stems else None
        if not match or match.path not in paired_files:
            items.append(AnnotatedImage(mask, [name]))
    return items


def _is_image_name(index: FileIndex, name: str) -> bool:
    # A mask may be named after its image's complete file name, as in `1.jpg.png`.
    return index.is_image_stem(name) or index.is_image_stem(Path(name).stem)


def _pair_within_directories(index: FileIndex) -> list[AnnotatedImage]:
    """Pair files with generic names, such as LabelMe's `img.png` and `label.png`, in a directory for each sample."""
    classify_stem = cache(classify_generic_stem)
    files: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for path in index.raster_files:
        # A generic name has no digits, and this test is much faster than parsing the name.
        if not any(map(str.isdigit, path.stem)) and (kind := classify_stem(path.stem)):
            files[path.parent, kind].append(path)
    return [
        AnnotatedImage(mask, image_path=images[0])
        for (directory, kind), images in files.items()
        if kind == "image" and len(images) == 1
        for mask in files.get((directory, "mask"), ())
    ]


def _pair_prefixed_predictions(index: FileIndex) -> list[AnnotatedImage]:
    """Pair `day1_a.png` with `day1/a.jpg`, which is how `predict` names the results of images with equal stems."""
    if not index.mask_directory:
        return []
    stems = zip(make_unique_stems(index.images), index.images, strict=True)
    image_by_stem = {stem: image for stem, image in stems if stem == f"{image.parent.name}_{image.stem}"}
    return [
        AnnotatedImage(mask, image_path=image_by_stem[mask.stem])
        for mask in index.masks
        if mask.stem in image_by_stem
    ]


def _derive_image_names(index: FileIndex) -> dict[Path, str]:
    """Return the image name that each mask's name implies."""
    names = {}
    for mask in _select_mask_variants(index):
        stem = get_normalized_stem(mask)
        names[mask] = stem if index.is_image_stem(stem) else strip_mask_affixes(stem)
    # Weaker rules apply only if no name matches, so that a missing image is never replaced by a similar name.
    if names and not any(_is_image_name(index, name) for name in names.values()):
        names |= _match_by_prefix(index, list(names)) or _match_by_varying_part(index, list(names))
    for path in [] if index.mask_directory and index.masks else index.images:
        stem = get_normalized_stem(path)
        if (name := strip_mask_affixes(stem)) != stem and index.is_image_stem(name):
            names[path] = name
    return names


def _select_mask_variants(index: FileIndex) -> list[Path]:
    """Return the masks without their alternative encodings: `1_labelids` supersedes `1_color` and `1_instanceids`."""
    variants, best_ranks = {}, dict[tuple[Path, str], int]()
    for mask in index.masks:
        stem = get_normalized_stem(mask)
        base, variant = (stem, "ids") if index.is_image_stem(stem) else parse_mask_variant(stem)
        key, rank = (mask.parent, base), _VARIANT_PREFERENCE.index(variant)
        variants[mask], best_ranks[key] = (key, rank), min(rank, best_ranks.get(key, rank))
    return [mask for mask, (key, rank) in variants.items() if rank == best_ranks[key]]


def _match_by_prefix(index: FileIndex, masks: Sequence[Path]) -> dict[Path, str]:
    """Match names that differ only in trailing words: `7_labelids` with `7_front_vis`, or `7_final` with `7`."""
    stems_by_prefix: dict[str, set[str]] = defaultdict(set)
    for stem in map(get_normalized_stem, index.images):
        for prefix in list_stem_prefixes(stem):
            stems_by_prefix[prefix].add(stem)
    bases, candidates, names = {}, {}, {}
    for mask in masks:
        base, variant = parse_mask_variant(get_normalized_stem(mask))
        if variant == "auxiliary":
            continue
        base = strip_mask_affixes(base)
        if name := next(filter(index.is_image_stem, [base, *list_stem_prefixes(base)]), None):
            names[mask] = name
        elif base in stems_by_prefix:
            bases[mask], candidates[mask] = base, {stem[len(base) :] for stem in stems_by_prefix[base]}
    suffixes = _select_image_suffixes(candidates)
    for mask, mask_suffixes in candidates.items():
        if len(matching := sorted(mask_suffixes & suffixes)) > 1:
            raise DataError(
                f"{mask} matches both the images {bases[mask]}{matching[0]} and {bases[mask]}{matching[1]}. "
                "List each image with its mask in a text file in the source, one pair on each line."
            )
        if matching:
            names[mask] = bases[mask] + matching[0]
    return names


def _select_image_suffixes(candidates: Mapping[Path, set[str]]) -> set[str]:
    """Return the name suffixes to use. If a mask has several candidate images, prefer those of visible light."""
    suffixes = set().union(*candidates.values())
    visible = {suffix for suffix in suffixes if not VISIBLE_BAND_WORDS.isdisjoint(split_words(suffix))}
    rejected = {suffix for suffix in suffixes if not INVISIBLE_BAND_WORDS.isdisjoint(split_words(suffix))}
    for mask_suffixes in candidates.values():
        if mask_suffixes & visible:
            rejected |= mask_suffixes - visible
    return suffixes - rejected or suffixes


def _match_by_varying_part(index: FileIndex, masks: Sequence[Path]) -> dict[Path, str]:
    """Match names by the part that varies. This needs the user to have specified the mask directory."""
    if not index.mask_directory:
        return {}
    stem_by_part = dict(
        zip(_strip_common_affixes(index.images), map(get_normalized_stem, index.images), strict=True)
    )
    parts = zip(masks, _strip_common_affixes(masks), strict=True)
    return {mask: stem_by_part[part] for mask, part in parts if part in stem_by_part}


def _strip_common_affixes(paths: Sequence[Path]) -> list[str]:
    """Return each stem without the prefix and suffix that all stems have. Numbers are not split."""
    stems = list(map(get_normalized_stem, paths))
    prefix_length, suffix_length = (
        len(texts[0][: get_common_prefix_length(texts)].rstrip(string.digits)) if texts else 0
        for texts in (stems, [stem[::-1] for stem in stems])
    )
    return [stem[prefix_length : len(stem) - suffix_length] or stem for stem in stems]
